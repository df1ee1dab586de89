//! A clip's codes, and NumPy's file of them: `(1, codebooks, frames)`, as `MimiModel.decode` takes it.

use regex_lite::Regex;

use crate::io::Source;
use crate::models::Mimi;
use crate::{Result, ensure, error};

const MAGIC: &[u8] = b"\x93NUMPY";
/// Four days of 32 codebooks, as 64-bit integers.
const MAX_BYTES: u64 = 1_200_000_000;

#[derive(Debug, PartialEq)]
pub struct Codes {
    pub codebooks: usize,
    /// Frame by frame.
    pub values: Vec<u16>,
}

impl Codes {
    /// Checks whole numbers, given frame by frame, against a codec.
    pub fn new(
        config: &Mimi,
        codebooks: usize,
        values: impl ExactSizeIterator<Item = i64>,
    ) -> Result<Self> {
        let (codebooks, size, len) = (
            config.codebooks(Some(codebooks))?,
            config.codebook_size,
            values.len(),
        );
        ensure!(
            len.is_multiple_of(codebooks),
            Input,
            "{len} codes are not whole frames of {codebooks} codebooks"
        );
        let checked = values.enumerate().map(|(index, code)| {
            let (frame, codebook) = (index / codebooks, index % codebooks);
            ensure!(
                (0..size as i64).contains(&code),
                Input,
                "codebook {codebook} has the code {code} in frame {frame}, but codes run from 0 to {}. Bring codes \
                 that this codec made.",
                size - 1
            );
            Ok(code as u16)
        });
        Ok(Self {
            codebooks,
            values: checked.collect::<Result<_>>()?,
        })
    }

    pub fn frames(&self) -> usize {
        self.values.len() / self.codebooks
    }

    /// The file, in pieces. Its integers are 32-bit, the narrowest that PyTorch takes as indices.
    pub fn to_npy(&self) -> impl Iterator<Item = Vec<u8>> {
        let (codebooks, frames) = (self.codebooks, self.frames());
        // NumPy ends this with a comma, which is how `is_ours` tells its files from ours.
        let header = format!(
            "{{'descr': '<i4', 'fortran_order': False, 'shape': (1, {codebooks}, {frames})}}"
        );
        let row = move |codebook| {
            self.values
                .iter()
                .skip(codebook)
                .step_by(codebooks)
                .flat_map(|&code| i32::from(code).to_le_bytes())
                .collect()
        };
        [[MAGIC, &[1, 0, 118, 0], format!("{header:117}\n").as_bytes()].concat()]
            .into_iter()
            .chain((0..codebooks).map(row))
    }

    /// Whether a file that starts with these bytes came from [`Codes::to_npy`].
    pub fn is_ours(start: &[u8]) -> bool {
        let header = Regex::new(
            r"^.{4}\{'descr': '<i4', 'fortran_order': False, 'shape': \(1, \d+, \d+\)\}",
        );
        start.strip_prefix(MAGIC).is_some_and(|rest| {
            header
                .expect("valid")
                .is_match(&String::from_utf8_lossy(rest))
        })
    }

    pub async fn read(source: &dyn Source, config: &Mimi) -> Result<Self> {
        let (name, size) = (source.name(), source.size());
        ensure!(
            size <= MAX_BYTES,
            Input,
            "{name}: {size} bytes is over the limit of {MAX_BYTES} for codes. Split it."
        );
        Self::from_npy(&source.read(0, size as usize).await?, config)
            .map_err(|error| error.at(name))
    }

    /// The libraries for this format need a C compiler for every target, and the header is three fields.
    fn from_npy(bytes: &[u8], config: &Mimi) -> Result<Self> {
        let foreign = || {
            error!(
                Input,
                "this is not a NumPy array of integers. Bring what `hexquant encode` or numpy.save wrote."
            )
        };
        let rest = bytes.strip_prefix(MAGIC).ok_or_else(foreign)?;
        let (header, data) = match *rest {
            [1, _, a, b, ref rest @ ..] => rest.split_at_checked(u16::from_le_bytes([a, b]).into()),
            [2 | 3, _, a, b, c, d, ref rest @ ..] => {
                rest.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize)
            }
            _ => None,
        }
        .ok_or_else(foreign)?;
        let header = String::from_utf8_lossy(header);
        let field = |pattern: &str| {
            Some(Regex::new(pattern).expect("valid").captures(&header)?[1].to_owned())
        };
        let kind = field(r"'descr':\s*'([<>|][iu][1248])'")
            .ok_or_else(foreign)?
            .into_bytes();
        let by_frame = field(r"'fortran_order':\s*(True)").is_some();
        let shape = field(r"'shape':\s*\(([\d, ]*)\)").ok_or_else(foreign)?;
        let sizes: Vec<usize> = shape
            .split([',', ' '])
            .filter(|size| !size.is_empty())
            .map(|size| size.parse().unwrap_or(usize::MAX))
            .collect();
        let ([1, codebooks, frames] | [codebooks, frames]) = sizes[..] else {
            return Err(error!(
                Input,
                "its shape is ({shape}). Bring one clip, as (1, codebooks, frames)."
            ));
        };
        config
            .codebooks(Some(codebooks))
            .map_err(|error| error!(Input, "{error}. Its shape must be (1, codebooks, frames)."))?;
        let width = usize::from(kind[2] - b'0');
        ensure!(
            frames.checked_mul(codebooks * width) == Some(data.len()),
            Input,
            "it is damaged or cut short. Copy it again."
        );
        ensure!(frames > 0, Input, "it holds no frames");
        let code = |index: usize| {
            let place = if by_frame {
                index
            } else {
                index % codebooks * frames + index / codebooks
            };
            let mut bytes = [0; 8];
            bytes[8 - width..].copy_from_slice(&data[place * width..][..width]);
            if kind[0] == b'>' {
                bytes[8 - width..].reverse();
            }
            let (word, shift) = (u64::from_le_bytes(bytes), 64 - 8 * width);
            if kind[1] == b'i' {
                word as i64 >> shift
            } else {
                (word >> shift).min(i64::MAX as u64) as i64
            }
        };
        Self::new(config, codebooks, (0..codebooks * frames).map(code))
    }
}
