//! Number formats. Only what the HTP reads correctly can be built from these types.

mod activation;
mod encodings;
mod kv;
mod rough_head;
mod weight;

pub use activation::{Affine, Encoding, Precision};
pub use encodings::{Encodings, StoredEncodings};
pub use kv::{CacheEncoding, KvFormat, TokenScale};
pub use rough_head::{Likelihood, ROUGH_FORMAT, Rescorer, roughened};
pub use weight::{BlockSize, MAX_MULTIPLIER, PackedWeight, WeightBits, WeightFormat, words_for};
