//! A small table of the tokens that a model tends to write after each short phrase. Guesses are made from it.
//!
//! docs/artifact.md gives its format.

use xxhash_rust::xxh3::xxh3_64;

/// A phrase has at most this many tokens. The empty phrase stands for any rare token.
pub const LONGEST_PHRASE: usize = 3;
/// Each phrase keeps this many successors.
pub const SUCCESSORS: usize = 7;
/// A word holds a key above a count, or a token above its share. The lower of the two has this many bits.
const COUNT_BITS: u32 = 6;
const SHARE_BITS: u32 = 12;
const MAX_COUNT: u32 = (1 << COUNT_BITS) - 1;
const WHOLE_SHARE: u32 = (1 << SHARE_BITS) - 1;

/// One phrase: a word with its key and how often it was seen, and then a word for each successor.
pub type Entry = [u32; 1 + SUCCESSORS];

/// The entries are in the order of their keys. A damaged table can only make guesses worse.
#[derive(Default)]
pub struct Successors {
    entries: Vec<Entry>,
}

/// Some tokens, each with its chance of coming next.
#[derive(Default)]
pub struct Chances(pub Vec<(u32, f32)>);

impl Chances {
    pub fn add(&mut self, token: u32, chance: f32) {
        match self.0.iter_mut().find(|(known, _)| *known == token) {
            Some((_, total)) => *total += chance,
            None => self.0.push((token, chance)),
        }
    }

    pub fn scale(&mut self, factor: f32) {
        for (_, chance) in &mut self.0 {
            *chance *= factor;
        }
    }

    pub fn total(&self) -> f32 {
        self.0.iter().map(|(_, chance)| chance).sum()
    }

    /// Removes the likeliest token, and returns it.
    pub fn take_best(&mut self) -> Option<(u32, f32)> {
        let best = (0..self.0.len()).max_by(|&a, &b| self.0[a].1.total_cmp(&self.0[b].1))?;
        Some(self.0.swap_remove(best))
    }
}

impl Successors {
    pub const EMPTY: &Self = &Self {
        entries: Vec::new(),
    };

    /// The entries that a model's table has room for. More would hardly improve the guesses.
    pub fn capacity(vocabulary_size: usize) -> usize {
        const MOST: usize = 12_288;
        MOST.min(vocabulary_size.div_ceil(4))
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let (entries, _) = bytes.as_chunks::<{ size_of::<Entry>() }>();
        Self {
            entries: bytemuck::pod_collect_to_vec(entries),
        }
    }

    /// Two phrases may have one key, which costs a guess and no more.
    pub fn key(phrase: &[u32]) -> u32 {
        xxh3_64(bytemuck::cast_slice(phrase)) as u32 >> COUNT_BITS
    }

    /// The entry of a phrase that was seen `count` times, where the `chances` are summed over those times.
    pub fn entry(key: u32, count: usize, mut chances: Chances) -> Entry {
        let mut entry = Entry::default();
        entry[0] = key << COUNT_BITS | MAX_COUNT.min(count as u32);
        for word in &mut entry[1..] {
            if let Some((token, chance)) = chances.take_best() {
                let share = (chance / count as f32 * WHOLE_SHARE as f32) as u32;
                *word = token << SHARE_BITS | share.min(WHOLE_SHARE);
            }
        }
        entry
    }

    /// How often a phrase was seen, and the share of those times that each successor had.
    pub fn after(&self, phrase: &[u32]) -> Option<(u32, impl Iterator<Item = (u32, f32)>)> {
        let key_of = |entry: &Entry| entry[0] >> COUNT_BITS;
        let found = self
            .entries
            .binary_search_by_key(&Self::key(phrase), key_of);
        let [first, successors @ ..] = self.entries[found.ok()?];
        let used = successors.into_iter().filter(|word| word & WHOLE_SHARE > 0);
        let shares = used.map(|word| {
            let share = (word & WHOLE_SHARE) as f32 / WHOLE_SHARE as f32;
            (word >> SHARE_BITS, share)
        });
        Some((first & MAX_COUNT, shares))
    }
}
