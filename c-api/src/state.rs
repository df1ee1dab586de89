//! What an open model holds between calls.

use hexquant_core::{Result, error};
use hexquant_qnn::{Chat, CodecStep, Decoder, Encoder};
use pollster::block_on;

pub(crate) enum State {
    Chat(Box<Chat>),
    Codec(Box<Streams>),
}

impl State {
    pub fn chat(&mut self) -> Result<&mut Chat> {
        match self {
            Self::Chat(chat) => Ok(chat),
            Self::Codec(_) => Err(error!(Unsupported, "this model is not a language model")),
        }
    }

    pub fn codec(&mut self) -> Result<&mut Streams> {
        match self {
            Self::Codec(streams) => Ok(streams),
            Self::Chat(_) => Err(error!(Unsupported, "this model is not an audio codec")),
        }
    }

    pub fn reset(&mut self) -> Result<()> {
        match self {
            Self::Chat(chat) => chat.reset(),
            Self::Codec(streams) => streams.reset()?,
        }
        Ok(())
    }
}

/// A codec with one stream each way, at the codec's own sampling rate.
pub(crate) struct Streams {
    pub model: Box<dyn CodecStep>,
    encoder: Encoder,
    decoder: Decoder,
}

impl Streams {
    pub fn new(model: Box<dyn CodecStep>) -> Result<Self> {
        Ok(Self {
            encoder: new_encoder(&*model)?,
            decoder: Decoder::default(),
            model,
        })
    }

    pub fn encode(&mut self, samples: &[f32]) -> Result<Vec<u16>> {
        block_on(self.encoder.push(&mut *self.model, samples))
    }

    pub fn decode(&mut self, codes: &[u16]) -> Result<Vec<f32>> {
        let codes = codes.iter().map(|&code| i64::from(code));
        block_on(self.decoder.push(&mut *self.model, codes))
    }

    fn reset(&mut self) -> Result<()> {
        self.model.rest();
        self.encoder = new_encoder(&*self.model)?;
        self.decoder = Decoder::default();
        Ok(())
    }
}

fn new_encoder(model: &dyn CodecStep) -> Result<Encoder> {
    let config = model.config();
    Encoder::new(config, config.sampling_rate)
}
