//! A codec's streams, and files of audio and of codes.

use hexquant_core::audio::{AudioReader, Codes};
use hexquant_core::backend::DeviceChoice;
use hexquant_core::error;
use hexquant_core::runtime::{CodecSimulator, Decoder, Encoder};
use serde::Deserialize;
use wasm_bindgen::prelude::*;

use crate::convert::{Result, from_js};
use crate::files::{JsFile, LentFile};
use crate::model::Model;

/// No codebook has this code, so the core refuses it.
const INVALID_CODE: i64 = -1;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Settings {
    device: Option<DeviceChoice>,
    codebooks: Option<usize>,
    sample_rate: Option<usize>,
}

/// One stream, in either direction.
#[wasm_bindgen]
pub struct Stream {
    model: CodecSimulator,
    /// This is `None` once the stream has ended or failed.
    encoder: Option<Encoder>,
    decoder: Decoder,
}

#[wasm_bindgen(getter_with_clone)]
pub struct ReadCodes {
    pub codebooks: usize,
    pub values: Vec<u16>,
}

#[wasm_bindgen]
impl Model {
    pub async fn stream(&self, settings: JsValue) -> Result<Stream> {
        let settings: Settings = from_js(settings, "options")?;
        let config = self.config().codec()?;
        let sample_rate = settings.sample_rate.unwrap_or(config.sampling_rate);
        let encoder = Encoder::new(config, sample_rate)?;
        let device = settings.device.unwrap_or_default();
        let model = self.codec(device, settings.codebooks).await?;
        Ok(Stream {
            model,
            encoder: Some(encoder),
            decoder: Decoder::default(),
        })
    }

    #[wasm_bindgen(js_name = readAudio)]
    pub async fn read_audio(&self, file: JsFile, seconds: f64) -> Result<Vec<f32>> {
        let rate = self.config().codec()?.sampling_rate;
        let wanted = (seconds * rate as f64) as usize;
        let file = LentFile::new(file);
        let mut reader = AudioReader::from_source(&*file, rate).await?;
        let mut samples = reader.read(wanted)?;
        samples.truncate(wanted);
        Ok(samples)
    }

    #[wasm_bindgen(js_name = readCodes)]
    pub async fn read_codes(&self, file: JsFile) -> Result<ReadCodes> {
        let config = self.config().codec()?;
        let file = LentFile::new(file);
        let Codes { codebooks, values } = Codes::read(&*file, config).await?;
        Ok(ReadCodes { codebooks, values })
    }

    #[wasm_bindgen(js_name = writeCodes)]
    pub fn write_codes(&self, codebooks: usize, values: &[f64]) -> Result<Vec<u8>> {
        let config = self.config().codec()?;
        let codes = Codes::new(config, codebooks, as_codes(values))?;
        Ok(codes.to_npy().flatten().collect())
    }
}

/// JavaScript's numbers as codes. A number that is not whole becomes [`INVALID_CODE`].
fn as_codes(values: &[f64]) -> impl ExactSizeIterator<Item = i64> {
    values.iter().map(|&value| {
        if value.fract() == 0.0 {
            value as i64
        } else {
            INVALID_CODE
        }
    })
}

#[wasm_bindgen]
impl Stream {
    /// With no samples, it ends the stream.
    pub async fn encode(&mut self, samples: Option<Vec<f32>>) -> Result<Vec<u16>> {
        let mut encoder = self
            .encoder
            .take()
            .ok_or_else(|| error!(Input, "this stream has ended"))?;
        let Some(samples) = samples else {
            return Ok(encoder.finish(&mut self.model).await?);
        };
        let codes = encoder.push(&mut self.model, &samples).await?;
        self.encoder = Some(encoder);
        Ok(codes)
    }

    pub async fn decode(&mut self, codes: Vec<f64>) -> Result<Vec<f32>> {
        Ok(self.decoder.push(&mut self.model, as_codes(&codes)).await?)
    }
}
