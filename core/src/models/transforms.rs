//! The choices, beside a model's configuration, that shape its graph. An artifact stores all of them, so that tuning
//! a default here never changes what an old file computes.

use serde::{Deserialize, Serialize};

use crate::{Result, ensure};

/// The odd factors of the sizes that there is a Hadamard matrix for: Sylvester's, and Paley's four.
const CONSTRUCTIBLE: [usize; 5] = [1, 3, 7, 9, 15];
/// A dense matrix of this side takes 64 MB, which is all that a file may ask for.
const LARGEST_HADAMARD: usize = 4096;

/// The rewrites that make a model easier to quantize without changing what it computes. The default is none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Transforms {
    /// Rotate the residual stream, and each head's values. Both fold into the weights.
    pub rotate_residual: bool,
    /// Apply the norms' gains at run time, between two Hadamards. Folding them in is free at run time, but
    /// makes some of a weight's columns far larger than others, and so coarsens the grid for all.
    pub separate_gains: bool,
    /// A Hadamard before the last projection of each feed-forward network.
    pub rotate_feed_forward: bool,
    /// A Hadamard on queries and keys, which spreads the keys' outliers before they are cached.
    pub rotate_keys: bool,
    /// Let the head use the embedding's table, where the checkpoint ties them.
    pub share_table: bool,
    pub hadamards: Hadamards,
}

/// How large each Hadamard matrix is made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hadamards {
    /// The largest one for the residual stream.
    pub max_residual: usize,
    /// A stream whose width allows only a smaller one gets a dense rotation and folded gains.
    pub min_residual: usize,
    /// The largest one anywhere else.
    pub max_inner: usize,
    /// A convolution gets one only if it does this many multiplications for each value of its input.
    pub min_convolution_work: usize,
    /// A size is one of these times a power of two.
    pub odd_factors: Vec<usize>,
}

/// The tuning that new files get.
impl Default for Hadamards {
    fn default() -> Self {
        Self {
            // The first token's residual has outliers thousands of times the usual size, which set its 16-bit step.
            max_residual: 256,
            // A narrower one spreads too little.
            min_residual: 16,
            // This is wide enough to spread an outlier, and small beside the projection that follows it.
            max_inner: 64,
            // The Hadamard then adds at most a sixth to the work.
            min_convolution_work: 384,
            odd_factors: CONSTRUCTIBLE.into(),
        }
    }
}

impl Hadamards {
    /// The size for a residual stream of this width, unless it would be too small to help.
    pub fn residual(&self, width: usize) -> Option<usize> {
        let size = self.largest(width, self.max_residual);
        (size >= self.min_residual).then_some(size)
    }

    /// The size for any other edge of this width. A size of one mixes nothing.
    pub fn inner(&self, width: usize) -> usize {
        self.largest(width, self.max_inner)
    }

    fn largest(&self, width: usize, limit: usize) -> usize {
        let fits = |&size: &usize| {
            let odd = size >> size.trailing_zeros();
            // Only a power of two has a Hadamard matrix whose size is not a multiple of four.
            let exists = odd == 1 || size.is_multiple_of(4);
            width.is_multiple_of(size) && exists && self.odd_factors.contains(&odd)
        };
        (1..=limit).rfind(fits).unwrap_or(1)
    }

    /// Checks the sizes that a file asks for.
    pub fn validate(&self) -> Result<()> {
        let known = self
            .odd_factors
            .iter()
            .all(|factor| CONSTRUCTIBLE.contains(factor));
        let small = self.max_residual.max(self.max_inner) <= LARGEST_HADAMARD;
        ensure!(
            known && small,
            Artifact,
            "it asks for a Hadamard matrix that can't be made"
        );
        Ok(())
    }
}
