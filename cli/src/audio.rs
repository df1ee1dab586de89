//! `hexquant encode` and `hexquant decode`. Audio is never held whole, so a file may be hours long.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use hexquant_core::audio::{AudioReader, Codes};
use hexquant_core::runtime::{CodecStep, Decoder, Encoder};
use hexquant_core::{Result, ensure, error};
use hexquant_qnn::files;
use hexquant_qnn::output::OutputFile;

use crate::arguments::Target;
use crate::terminal::{Bar, note, print};

/// Frames that go to the codec at once, unless it is streaming.
const BATCH: usize = 32;
/// What a WAV file's 32-bit length allows.
const MAX_WAV_SAMPLES: u64 = (1 << 31) - 64;
/// The chunk in which a WAV file names the program that made it. It tells our files from the user's recordings.
const MADE_BY_US: &[u8] = b"LIST\x16\0\0\0INFOISFT\x0a\0\0\0hexquant\0\0";

#[derive(Args)]
pub struct AudioArguments {
    /// A .hexq file, or a compiled folder
    artifact: PathBuf,
    /// To encode: WAV, FLAC, MP3 or Ogg Vorbis. To decode: codes, as .npy
    input: PathBuf,
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace the output even if hexquant did not make it
    #[arg(long)]
    force: bool,
    /// How many codebooks to use [default: 8 to encode, and all that the file has to decode]
    #[arg(long, value_name = "N")]
    codebooks: Option<usize>,
    /// Take one frame at a time, as a live stream would. The HTP always does
    #[arg(long)]
    stream: bool,
    #[command(flatten)]
    target: Target,
}

pub fn open(path: &Path, rate: usize) -> Result<AudioReader> {
    let name = files::open(path)?.name().to_owned();
    AudioReader::new(
        &name,
        File::open(path).map_err(|cause| error!(Io, "{name} can't be read: {cause}"))?,
        rate,
    )
}

impl AudioArguments {
    fn batch(&self) -> usize {
        if self.stream { 1 } else { BATCH }
    }

    fn report(&self, model: &dyn CodecStep, frames: usize) -> Result<()> {
        let seconds = (frames as f64) * model.config().frame_len() as f64
            / model.config().sampling_rate as f64;
        print(&format!(
            "Wrote {}: {frames} frames of {} codebooks, {seconds:.2} s\n",
            self.output.display(),
            model.codebooks()
        ))
    }
}

pub async fn encode(arguments: AudioArguments) -> Result<()> {
    let mut source = arguments.target.open(&arguments.artifact, None)?;
    let config = source.artifact.codec()?.clone();
    let mut reader = open(&arguments.input, config.sampling_rate)?;
    let output = OutputFile::new(
        &arguments.output,
        |start, _| Codes::is_ours(start),
        arguments.force,
    )
    .await?;
    output
        .write(async |file| {
            let mut model = source.codec(arguments.codebooks)?;
            source.take_notices().iter().for_each(|notice| note(notice));
            let (mut encoder, bar) = (Encoder::new(&config, config.sampling_rate)?, Bar::new());
            let (mut codes, len) = (
                Codes {
                    codebooks: model.codebooks(),
                    values: Vec::new(),
                },
                arguments.batch() * config.frame_len(),
            );
            while let Some(samples) = Some(reader.read(len)?).filter(|samples| !samples.is_empty())
            {
                for samples in samples.chunks(len) {
                    codes
                        .values
                        .extend(encoder.push(&mut *model, samples).await?);
                }
                bar.show("Encoding", reader.fraction());
            }
            codes.values.extend(encoder.finish(&mut *model).await?);
            let written = codes.to_npy().try_for_each(|part| file.write_all(&part));
            written
                .map(|()| (model, codes.frames()))
                .map_err(|cause| files::unwritable(arguments.output.display(), cause))
        })
        .await
        .and_then(|(model, frames)| arguments.report(&*model, frames))
}

/// Adds [`MADE_BY_US`] to a finished WAV file.
fn sign(wav: &mut File) -> io::Result<()> {
    /// The length of all that follows it comes after "RIFF".
    const LEN_PLACE: u64 = 4;
    let len = wav.seek(SeekFrom::End(0))? + MADE_BY_US.len() as u64;
    wav.write_all(MADE_BY_US)?;
    wav.seek(SeekFrom::Start(LEN_PLACE))?;
    wav.write_all(&((len - LEN_PLACE - 4) as u32).to_le_bytes())
}

pub async fn decode(arguments: AudioArguments) -> Result<()> {
    let (mut source, output) = (
        arguments.target.open(&arguments.artifact, None)?,
        arguments.output.display(),
    );
    let config = source.artifact.codec()?.clone();
    let is_wav = arguments
        .output
        .extension()
        .is_none_or(|extension| extension.eq_ignore_ascii_case("wav"));
    ensure!(
        is_wav,
        Input,
        "{output}: only WAV is written. Give the file that extension."
    );
    let codes = Codes::read(&*files::open(&arguments.input)?, &config).await?;
    let (used, input) = (
        arguments.codebooks.unwrap_or(codes.codebooks),
        arguments.input.display(),
    );
    ensure!(
        used <= codes.codebooks,
        Input,
        "{input} has only {} codebooks",
        codes.codebooks
    );
    let fits = codes.frames() as u64 * config.frame_len() as u64 <= MAX_WAV_SAMPLES;
    ensure!(
        fits,
        Input,
        "{input} is longer than a WAV file can be. Split it."
    );
    let wav_file = OutputFile::new(
        &arguments.output,
        |_, end| end.ends_with(MADE_BY_US),
        arguments.force,
    )
    .await?;
    let model = wav_file.write(async |file| {
        let (mut model, failed) = (source.codec(Some(used))?, |cause| {
            files::unwritable(&output, cause)
        });
        source.take_notices().iter().for_each(|notice| note(notice));
        let (sample_rate, sample_format) = (config.sampling_rate as u32, hound::SampleFormat::Int);
        let format = hound::WavSpec {
            channels: 1,
            sample_rate,
            bits_per_sample: 16,
            sample_format,
        };
        let (mut wav, mut decoder, bar) = (
            hound::WavWriter::new(BufWriter::new(&mut *file), format).map_err(failed)?,
            Decoder::default(),
            Bar::new(),
        );
        for (index, frames) in codes
            .values
            .chunks(arguments.batch() * codes.codebooks)
            .enumerate()
        {
            let kept: Vec<i64> = frames
                .chunks(codes.codebooks)
                .flat_map(|frame| &frame[..used])
                .map(|&code| code.into())
                .collect();
            let samples = decoder.push(&mut *model, kept.into_iter()).await?;
            let mut block = wav.get_i16_writer(samples.len() as u32);
            samples
                .iter()
                .for_each(|sample| block.write_sample((sample * 32768.0).round() as i16));
            block.flush().map_err(failed)?;
            bar.show(
                "Decoding",
                (index * arguments.batch()) as f32 / codes.frames() as f32,
            );
        }
        wav.finalize()
            .and_then(|()| Ok(sign(file)?))
            .map(|()| model)
            .map_err(failed)
    });
    arguments.report(&*model.await?, codes.frames())
}
