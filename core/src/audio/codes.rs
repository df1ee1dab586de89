//! A clip's codes, and NumPy's file of them: `(1, codebooks, frames)`, as `MimiModel.decode` takes it.

use regex_lite::Regex;

use crate::io::Source;
use crate::models::Mimi;
use crate::{Result, ensure, error};

const MAGIC: &[u8] = b"\x93NUMPY";
/// Our files are of version 1.0, in which the header's length takes two bytes.
const VERSION: [u8; 2] = [1, 0];
/// Our header is padded to this length, with its newline, so that the data starts at byte 128.
const HEADER_BYTES: u16 = 118;
/// This holds four days of 32 codebooks, as 64-bit integers.
const MAX_BYTES: u64 = 1_200_000_000;

#[derive(Debug, PartialEq)]
pub struct Codes {
    pub codebooks: usize,
    /// The codes lie frame by frame.
    pub values: Vec<u16>,
}

impl Codes {
    /// Checks whole numbers, given frame by frame, against a codec.
    pub fn new(
        config: &Mimi,
        codebooks: usize,
        values: impl ExactSizeIterator<Item = i64>,
    ) -> Result<Self> {
        let codebooks = config.codebooks(Some(codebooks))?;
        let size = config.codebook_size;
        let len = values.len();
        ensure!(
            len.is_multiple_of(codebooks),
            Input,
            "{len} codes are not whole frames of {codebooks} codebooks"
        );
        let mut checked = Vec::with_capacity(len);
        for (index, code) in values.enumerate() {
            let frame = index / codebooks;
            let codebook = index % codebooks;
            ensure!(
                (0..size as i64).contains(&code),
                Input,
                "codebook {codebook} has the code {code} in frame {frame}, but codes run from 0 to {}. Bring codes \
                 that this codec made.",
                size - 1
            );
            checked.push(code as u16);
        }
        Ok(Self {
            codebooks,
            values: checked,
        })
    }

    pub fn frames(&self) -> usize {
        self.values.len() / self.codebooks
    }

    /// Returns the file, in pieces. Its integers are 32-bit, the narrowest that PyTorch takes as indices.
    pub fn to_npy(&self) -> impl Iterator<Item = Vec<u8>> {
        let rows = (0..self.codebooks).map(|codebook| self.npy_row(codebook));
        std::iter::once(self.npy_header()).chain(rows)
    }

    fn npy_header(&self) -> Vec<u8> {
        let codebooks = self.codebooks;
        let frames = self.frames();
        // NumPy ends this with a comma, which is how `is_ours` tells its files from ours.
        let fields = format!(
            "{{'descr': '<i4', 'fortran_order': False, 'shape': (1, {codebooks}, {frames})}}"
        );
        let width = usize::from(HEADER_BYTES) - 1;
        let padded = format!("{fields:width$}\n");
        [
            MAGIC,
            &VERSION,
            &HEADER_BYTES.to_le_bytes(),
            padded.as_bytes(),
        ]
        .concat()
    }

    fn npy_row(&self, codebook: usize) -> Vec<u8> {
        let codes = self.values.iter().skip(codebook).step_by(self.codebooks);
        codes
            .flat_map(|&code| i32::from(code).to_le_bytes())
            .collect()
    }

    /// Tells whether a file that starts with these bytes came from [`Codes::to_npy`].
    pub fn is_ours(start: &[u8]) -> bool {
        const HEADER: &str =
            r"^.{4}\{'descr': '<i4', 'fortran_order': False, 'shape': \(1, \d+, \d+\)\}";

        let Some(rest) = start.strip_prefix(MAGIC) else {
            return false;
        };
        let header = Regex::new(HEADER).expect("valid");
        header.is_match(&String::from_utf8_lossy(rest))
    }

    pub async fn read(source: &dyn Source, config: &Mimi) -> Result<Self> {
        let name = source.name();
        let size = source.size();
        ensure!(
            size <= MAX_BYTES,
            Input,
            "{name}: {size} bytes is over the limit of {MAX_BYTES} for codes. Split it."
        );
        let bytes = source.read(0, size as usize).await?;
        Self::from_npy(&bytes, config).map_err(|error| error.at(name))
    }

    fn from_npy(bytes: &[u8], config: &Mimi) -> Result<Self> {
        let array = Array::parse(bytes).ok_or_else(|| {
            error!(
                Input,
                "this is not a NumPy array of integers. Bring what `hexquant encode` or numpy.save wrote."
            )
        })?;
        let ([1, codebooks, frames] | [codebooks, frames]) = array.sizes()[..] else {
            let shape = array.shape;
            return Err(error!(
                Input,
                "its shape is ({shape}). Bring one clip, as (1, codebooks, frames)."
            ));
        };
        config
            .codebooks(Some(codebooks))
            .map_err(|error| error!(Input, "{error}. Its shape must be (1, codebooks, frames)."))?;
        ensure!(
            frames.checked_mul(codebooks * array.element_bytes) == Some(array.data.len()),
            Input,
            "it is damaged or cut short. Copy it again."
        );
        ensure!(frames > 0, Input, "it holds no frames");
        let code = |index: usize| {
            if array.is_column_major {
                return array.element(index);
            }
            let frame = index / codebooks;
            let codebook = index % codebooks;
            array.element(codebook * frames + frame)
        };
        Self::new(config, codebooks, (0..codebooks * frames).map(code))
    }
}

/// A NumPy array of integers. The libraries for this format need a C compiler for every target, and its header is only
/// three fields.
struct Array<'a> {
    is_big_endian: bool,
    is_signed: bool,
    element_bytes: usize,
    is_column_major: bool,
    /// The sizes of the axes, as the header writes them.
    shape: String,
    data: &'a [u8],
}

impl<'a> Array<'a> {
    fn parse(file: &'a [u8]) -> Option<Self> {
        // The magic bytes are followed by the major and minor versions, and then by the header's length.
        let (header_len, rest) = match *file.strip_prefix(MAGIC)? {
            [1, _, a, b, ref rest @ ..] => (u16::from_le_bytes([a, b]).into(), rest),
            [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]), rest),
            _ => return None,
        };
        let (header, data) = rest.split_at_checked(header_len as usize)?;
        let header = String::from_utf8_lossy(header);
        let field = |pattern: &str| {
            let found = Regex::new(pattern).expect("valid").captures(&header)?;
            Some(found[1].to_owned())
        };
        let kind = field(r"'descr':\s*'([<>|][iu][1248])'")?;
        let [order, sign, digit] = *kind.as_bytes() else {
            return None;
        };
        Some(Self {
            is_big_endian: order == b'>',
            is_signed: sign == b'i',
            element_bytes: usize::from(digit - b'0'),
            is_column_major: field(r"'fortran_order':\s*(True)").is_some(),
            shape: field(r"'shape':\s*\(([\d, ]*)\)")?,
            data,
        })
    }

    /// A size that is too large to count saturates, and so fails whichever check it meets.
    fn sizes(&self) -> Vec<usize> {
        self.shape
            .split([',', ' '])
            .filter(|size| !size.is_empty())
            .map(|size| size.parse().unwrap_or(usize::MAX))
            .collect()
    }

    fn element(&self, index: usize) -> i64 {
        let len = self.element_bytes;
        // The element goes at the top of a word, so that shifting it down can extend its sign.
        let mut word = [0; size_of::<u64>()];
        let spare_bytes = word.len() - len;
        word[spare_bytes..].copy_from_slice(&self.data[index * len..][..len]);
        if self.is_big_endian {
            word[spare_bytes..].reverse();
        }
        let shift = 8 * spare_bytes;
        if self.is_signed {
            i64::from_le_bytes(word) >> shift
        } else {
            let unsigned = u64::from_le_bytes(word) >> shift;
            unsigned.min(i64::MAX as u64) as i64
        }
    }
}
