//! What the lowering reads: a real artifact, or a stand-in for one that has yet to be made.

use async_trait::async_trait;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::Result;
use crate::artifact::Artifact;
use crate::graph::WeightId;
use crate::quant::{Affine, Encodings, PackedWeight, StoredEncodings, WeightFormat};
use crate::recipe::Plan;

#[async_trait(?Send)]
pub trait Quantized {
    /// What error messages call it.
    fn name(&self) -> &str;
    fn plan(&self) -> &Plan;
    fn encodings(&self) -> &Encodings;
    async fn weight(&self, id: WeightId) -> Result<PackedWeight>;
}

#[async_trait(?Send)]
impl Quantized for Artifact {
    fn name(&self) -> &str {
        self.name()
    }

    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn encodings(&self) -> &Encodings {
        &self.encodings
    }

    async fn weight(&self, id: WeightId) -> Result<PackedWeight> {
        self.weight(id).await
    }
}

/// A plan with random weights and made-up ranges. Its graphs compute nonsense, but take as long as the real ones.
pub struct StandIn {
    name: String,
    plan: Plan,
    encodings: Encodings,
}

impl StandIn {
    /// The plan must have no budget left to spend.
    pub fn new(name: &str, plan: Plan) -> Result<Self> {
        /// Ranges are about this large in a real model.
        const MAGNITUDE: f32 = 8.0;
        let mut stored = StoredEncodings::new();
        for (node, choice) in plan.nodes() {
            let Some(max_code) = choice.precision.max_code() else {
                continue;
            };
            for edge in node.edges() {
                // Real ranges all differ, and QNN can skip work between two that are equal.
                let magnitude = MAGNITUDE + (edge.index() as f32).sin();
                let grid = Affine::symmetric(magnitude, max_code);
                stored.insert(
                    plan.network[edge].name.clone(),
                    (grid.scale(), grid.zero_point()),
                );
            }
        }
        Ok(Self {
            name: name.into(),
            encodings: plan.encodings(&stored)?,
            plan,
        })
    }
}

#[async_trait(?Send)]
impl Quantized for StandIn {
    fn name(&self) -> &str {
        &self.name
    }

    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn encodings(&self) -> &Encodings {
        &self.encodings
    }

    async fn weight(&self, id: WeightId) -> Result<PackedWeight> {
        /// The largest weight of each channel is about this large.
        const MAGNITUDE: f32 = 0.1;
        let weight = &self.plan.network[id];
        let format = self.plan.format(id);
        let mut random = ChaCha8Rng::seed_from_u64(id.index() as u64);
        if format == WeightFormat::Half {
            let values = (0..weight.elements()).map(|_| random.random_range(-MAGNITUDE..MAGNITUDE));
            return PackedWeight::from_floats(weight.inputs, &Vec::from_iter(values));
        }
        let (code_words, multiplier_words) = format.row_words(weight.inputs);
        let mut random_rows = |words: usize| {
            let mut bytes = vec![0_u8; weight.outputs * words * size_of::<u32>()];
            random.fill(&mut bytes[..]);
            bytes
        };
        let codes = random_rows(code_words);
        let mut multipliers = random_rows(multiplier_words);
        // Every channel needs a group at the largest multiplier.
        for first_of_row in multipliers
            .iter_mut()
            .step_by(multiplier_words.max(1) * size_of::<u32>())
        {
            *first_of_row = u8::MAX;
        }
        let (_, highest_code) = format.code_range();
        let scales = vec![MAGNITUDE / highest_code; weight.outputs];
        PackedWeight::new(format, weight.inputs, codes, multipliers, scales)
    }
}
