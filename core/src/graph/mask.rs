//! Which keys each query of an attention sees.

/// Under a causal or sliding mask, the queries are the last positions of the keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    /// A query sees its own position and every earlier one.
    Causal,
    /// A query sees this many of the latest positions, its own included.
    Sliding(usize),
    /// Every query sees every key. There may be more or fewer keys than queries.
    Full,
}

impl Mask {
    /// How many positions a query sees at most, if the mask sets a limit.
    pub fn window(self) -> Option<usize> {
        match self {
            Self::Sliding(window) => Some(window),
            Self::Causal | Self::Full => None,
        }
    }
}
