//! The one hash that files, journals and caches use to notice damage.

use xxhash_rust::xxh3::xxh3_64;

/// The length of a checksum, which is written in hexadecimal.
pub const CHECKSUM_LEN: usize = 16;

pub fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}
