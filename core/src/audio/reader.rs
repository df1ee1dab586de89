//! Reads a WAV, FLAC, MP3 or Ogg Vorbis file a little at a time, as mono at the codec's rate.

use std::io::{Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use symphonia::core::codecs::audio::well_known::{CODEC_ID_FLAC, CODEC_ID_MP3, CODEC_ID_VORBIS};
use symphonia::core::codecs::audio::{AudioCodecId, AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error as Failure;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadBytes, ReadOnlySource};
use symphonia::core::packet::Packet;
use symphonia::core::units::Duration;

use super::Resampler;
use crate::checkpoint::refuse_lookalike;
use crate::io::Source;
use crate::{Error, Result, ensure, error};

/// No larger file than this is held whole. One that the platform can read in place has no limit.
const MAX_HELD_BYTES: u64 = 1_000_000_000;
/// Full scale is one. Floats may pass it, but only unscaled integers pass it by this much.
const MAX_SAMPLE: f32 = 100.0;
const REMEDY: &str = "Bring a WAV, FLAC, MP3 or Ogg Vorbis file.";
/// Tags that some programs put after a WAV file's last chunk are shorter than this.
const MAX_STRAY_BYTES: u64 = 1024;
const EXTENSIONS: [&str; 5] = ["wav", "flac", "mp3", "ogg", "oga"];

pub struct AudioReader {
    name: String,
    /// This is `None` once the file has ended.
    format: Option<Box<dyn FormatReader>>,
    decoder: Box<dyn AudioDecoder>,
    codec: AudioCodecId,
    track: u32,
    rate: u32,
    resampler: Resampler,
    /// The samples of each channel that the header promises, if it does.
    promised: Option<u64>,
    /// The samples of each channel that have been read so far.
    read: u64,
    /// The samples that an MP3's encoder added after the promised ones.
    padding: u64,
    size: u64,
    counts: Arc<Counts>,
}

/// What the library does not tell us of the bytes that it has read.
#[derive(Default)]
struct Counts {
    /// Many files do not state how long their audio is, so this gives the progress.
    bytes: AtomicU64,
    /// The library skips the frames of a second FLAC file that has been joined to the first.
    flac_headers: AtomicU64,
}

/// A file that keeps [`Counts`] as the library reads it.
struct Counted<R> {
    file: R,
    counts: Arc<Counts>,
    /// The last eight bytes, with the latest one lowest, so that a header is found even if it straddles two reads.
    last_bytes: u64,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        const FLAC_HEADERS: [&[u8; 8]; 2] = [b"fLaC\x00\0\0\x22", b"fLaC\x80\0\0\x22"];
        let len = self.file.read(buffer)?;
        self.counts.bytes.fetch_add(len as u64, Ordering::Relaxed);
        for &byte in &buffer[..len] {
            self.last_bytes = self.last_bytes << 8 | u64::from(byte);
            if FLAC_HEADERS.contains(&&self.last_bytes.to_be_bytes()) {
                self.counts.flac_headers.fetch_add(1, Ordering::Relaxed);
            }
        }
        Ok(len)
    }
}

/// Tells which of a folder's files to read as audio. A file that is named outright is judged by its contents.
pub fn has_audio_extension(name: &str) -> bool {
    let Some((_, extension)) = name.rsplit_once('.') else {
        return false;
    };
    EXTENSIONS.contains(&extension.to_ascii_lowercase().as_str())
}

fn unreadable(name: &str, cause: &Failure) -> Error {
    match cause {
        Failure::Unsupported(_) => error!(
            Input,
            "{name} is not audio that can be read ({cause}). {REMEDY}"
        ),
        Failure::ResetRequired => error!(
            Unsupported,
            "{name} is several streams chained together. Save it as one."
        ),
        _ => error!(
            Input,
            "{name} is damaged or cut short ({cause}). Copy it again."
        ),
    }
}

impl AudioReader {
    pub fn new(name: &str, file: impl MediaSource + 'static, target_rate: usize) -> Result<Self> {
        let size = file.byte_len().unwrap_or(0);
        ensure!(size > 0, Input, "{name} is empty. {REMEDY}");
        let counts = Arc::<Counts>::default();
        // If it could seek, the library would guess an MP3's length from its first frames, and stop there.
        let source = ReadOnlySource::new(Counted {
            file,
            counts: counts.clone(),
            last_bytes: 0,
        });
        let stream = MediaSourceStream::new(Box::new(source), Default::default());
        let failed = |cause| unreadable(name, &cause);
        let format = symphonia::default::get_probe().probe(
            &Default::default(),
            stream,
            Default::default(),
            Default::default(),
        );
        let format = format.map_err(failed)?;

        let no_audio = || error!(Input, "{name} holds no audio that can be read. {REMEDY}");
        let track = format
            .default_track(TrackType::Audio)
            .ok_or_else(no_audio)?;
        let parameters = track
            .codec_params
            .as_ref()
            .and_then(|any| any.audio())
            .ok_or_else(no_audio)?;
        let decoder = symphonia::default::get_codecs()
            .make_audio_decoder(parameters, &AudioDecoderOptions::default())
            .map_err(failed)?;
        let rate = parameters.sample_rate.unwrap_or(0);
        let resampler =
            Resampler::new(rate as usize, target_rate).map_err(|error| error.at(name))?;
        Ok(Self {
            name: name.into(),
            decoder,
            codec: parameters.codec,
            track: track.id,
            rate,
            resampler,
            promised: track.num_frames,
            read: 0,
            padding: track.padding.unwrap_or(0).into(),
            size,
            counts,
            format: Some(format),
        })
    }

    /// A file on the local disk is streamed, so it may be hours long. Any other is held whole.
    pub async fn from_source(source: &dyn Source, target_rate: usize) -> Result<Self> {
        let name = source.name();
        refuse_lookalike(source).await?;
        #[cfg(not(target_arch = "wasm32"))]
        if let Some(path) = source.path() {
            let file = std::fs::File::open(path)
                .map_err(|cause| error!(Io, "{name} can't be read: {cause}"))?;
            return Self::new(name, file, target_rate);
        }
        let size = source.size();
        ensure!(
            size <= MAX_HELD_BYTES,
            Input,
            "{name}: {size} bytes is over the limit of {MAX_HELD_BYTES}. Split it."
        );
        let bytes = source.read(0, size as usize).await?;
        Self::new(name, Cursor::new(bytes), target_rate)
    }

    /// Returns the share of the file that has been read.
    pub fn fraction(&self) -> f32 {
        self.counts.bytes.load(Ordering::Relaxed) as f32 / self.size as f32
    }

    /// Returns at least `wanted` samples, unless the file ends first. After its end, it returns none.
    pub fn read(&mut self, wanted: usize) -> Result<Vec<f32>> {
        let mut output = Vec::new();
        let mut interleaved = Vec::new();
        while output.len() < wanted && self.format.is_some() {
            let Some(packet) = self.next_packet()? else {
                self.check_end()?;
                output.extend(self.resampler.finish());
                break;
            };
            let mono = self.decode(&packet, &mut interleaved)?;
            self.read += mono.len() as u64;
            output.extend(self.resampler.push(&mono));
        }
        Ok(output)
    }

    /// Decodes a packet into `interleaved`, which is only a buffer, and returns the mean of its channels.
    fn decode(&mut self, packet: &Packet, interleaved: &mut Vec<f32>) -> Result<Vec<f32>> {
        let name = &self.name;
        let decoded = self
            .decoder
            .decode(packet)
            .map_err(|cause| unreadable(name, &cause))?;
        ensure!(
            decoded.spec().rate() == self.rate,
            Unsupported,
            "{name} changes its sample rate. Save it with one."
        );
        decoded.copy_to_vec_interleaved(interleaved);
        let channels = decoded.num_planes().max(1);
        let mean = |samples: &[f32]| samples.iter().sum::<f32>() / channels as f32;
        let mono: Vec<f32> = interleaved.chunks(channels).map(mean).collect();
        check_samples(&mono).map_err(|error| error.at(name))?;
        Ok(mono)
    }

    fn next_packet(&mut self) -> Result<Option<Packet>> {
        loop {
            let format = self.format.as_mut().expect("the file has not ended");
            match format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track => {}
                Ok(Some(mut packet)) => {
                    if self.is_of_later_mp3(&packet) {
                        packet.trim_end = Duration::ZERO;
                    }
                    return Ok(Some(packet));
                }
                Ok(None) => return Ok(None),
                Err(cause) if self.is_natural_end(&cause) => return Ok(None),
                Err(cause) => return Err(unreadable(&self.name, &cause)),
            }
        }
    }

    /// MP3s are joined end to end, and then the header speaks only for the first. The library would trim the rest away.
    fn is_of_later_mp3(&self, packet: &Packet) -> bool {
        let Some(promised) = self.promised else {
            return false;
        };
        self.codec == CODEC_ID_MP3 && packet.pts.get() >= (promised + self.padding) as i64
    }

    /// An Ogg stream marks its last page. The others may just stop, and are then judged by their headers.
    fn is_natural_end(&self, failure: &Failure) -> bool {
        let Failure::IoError(cause) = failure else {
            return false;
        };
        cause.kind() == std::io::ErrorKind::UnexpectedEof && self.codec != CODEC_ID_VORBIS
    }

    fn check_end(&mut self) -> Result<()> {
        let name = &self.name;
        let read = self.read;
        let is_joined = self.counts.flac_headers.load(Ordering::Relaxed) > 1;
        ensure!(
            !is_joined,
            Unsupported,
            "{name} is several streams chained together. Save it as one."
        );
        // A file that was written to a pipe states no length.
        let promised = self.promised.unwrap_or(0);
        ensure!(
            read >= promised,
            Input,
            "{name} is damaged or cut short: it has {read} samples of {promised}. Copy it again."
        );
        let format = self.format.take().expect("the file has not ended");
        let rest = format.into_inner();
        let is_wav = ![CODEC_ID_FLAC, CODEC_ID_MP3, CODEC_ID_VORBIS].contains(&self.codec);
        ensure!(
            !is_wav || ends_with_chunks(rest, self.size).unwrap_or(false),
            Input,
            "{name} goes on after the {read} samples that its header states, so it is unfinished, or is several files \
             joined. Save it again as one."
        );
        ensure!(read > 0, Input, "{name} holds no samples. {REMEDY}");
        Ok(())
    }
}

/// Tells whether all that follows a WAV file's samples is chunks of notes about them.
fn ends_with_chunks(mut rest: MediaSourceStream, size: u64) -> std::io::Result<bool> {
    while size.saturating_sub(rest.pos()) > MAX_STRAY_BYTES {
        // Chunks start at even places.
        rest.ignore_bytes(rest.pos() % 2)?;
        let name = rest.read_quad_bytes()?;
        if name.starts_with(b"ID3") {
            return Ok(true);
        }
        let is_more_audio = name == *b"RIFF" || name == *b"data";
        let is_printable = name.iter().all(|byte| (b' '..=b'~').contains(byte));
        if is_more_audio || !is_printable {
            return Ok(false);
        }
        let len = rest.read_u32()?;
        rest.ignore_bytes(len.into())?;
    }
    Ok(true)
}

pub fn check_samples(samples: &[f32]) -> Result<()> {
    // A fold that never stops early compiles to vectors, as `all` does not.
    let sound = samples
        .iter()
        .fold(true, |sound, sample| sound & (sample.abs() <= MAX_SAMPLE));
    ensure!(
        sound,
        Input,
        "a sample is not a number, or is far beyond full scale. Scale samples to between -1 and 1."
    );
    Ok(())
}
