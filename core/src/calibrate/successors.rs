//! Makes the table of likely successors, from what the quantized model predicts for the calibration text.
//!
//! Only the built-in text is used, because the table would otherwise carry phrases of a user's text into the file.

use std::ops::Range;

use super::Context;
use super::windows::WindowSet;
use crate::Result;
use crate::backend::{Matrix, Update};
use crate::graph::WeightId;
use crate::interpreter::Input;
use crate::text::successors::{Chances, Entry, LONGEST_PHRASE, SUCCESSORS, Successors};

/// The logits of this many positions are read at once.
const POSITIONS_AT_ONCE: usize = 512;
/// The empty phrase learns from the tokens that occur at most this often.
const RARE: u32 = 2;

/// The likeliest tokens after one position, with chances that add up to one.
type Prediction = [(u32, f32); SUCCESSORS];

/// The table's bytes. The windows must have reached the head, whose weight is `head`.
pub async fn table(
    context: &Context<'_>,
    head: WeightId,
    windows: &WindowSet<'_>,
) -> Result<Vec<u8>> {
    let dataset = context.dataset;
    let mut texts = Vec::new();
    for (index, window) in dataset.windows.iter().enumerate().skip(dataset.own_count) {
        if let Input::Tokens(tokens) = &window.input {
            texts.push((index, &tokens[..]));
        }
    }
    let mut occurrences = vec![0; context.plan.network[head].outputs];
    for &token in texts.iter().flat_map(|(_, tokens)| *tokens) {
        occurrences[token as usize] += 1;
    }

    let predictor = Predictor::load(context, head, &occurrences).await?;
    let mut predictions = Vec::new();
    let mut sightings = Vec::new();
    for (index, tokens) in texts {
        for end in 1..=tokens.len() {
            let is_rare = occurrences[tokens[end - 1] as usize] <= RARE;
            let shortest = if is_rare { 0 } else { 1 };
            for len in shortest..=LONGEST_PHRASE.min(end) {
                let position = predictions.len() + end - 1;
                sightings.push(Sighting::new(&tokens[end - len..end], position));
            }
        }
        let inputs = windows.quantized(index).await?.output().clone();
        for start in (0..inputs.rows).step_by(POSITIONS_AT_ONCE) {
            let rows = start..inputs.rows.min(start + POSITIONS_AT_ONCE);
            predictions.extend(predictor.predict(context, &inputs, rows).await?);
        }
    }
    let capacity = Successors::capacity(occurrences.len());
    let entries = entries(sightings, &predictions, capacity);
    Ok(bytemuck::cast_slice(&entries).to_vec())
}

/// The head's rows for only the tokens that the text has. Those guess as well as all would, at a tenth of the work.
struct Predictor {
    tokens: Vec<u32>,
    /// Each part has a row for some of the tokens, in their order.
    parts: Vec<Matrix>,
}

impl Predictor {
    async fn load(context: &Context<'_>, head: WeightId, occurrences: &[u32]) -> Result<Self> {
        let weight = &context.plan.network[head];
        let mut tokens = Vec::new();
        let mut parts = Vec::new();
        for slice in weight.slices() {
            let values = context.loader.unrotated(head, slice.clone()).await?;
            let mut rows = Vec::new();
            for (token, row) in slice.zip(values.chunks(weight.inputs)) {
                if occurrences[token] > 0 {
                    tokens.push(token as u32);
                    rows.extend_from_slice(row);
                }
            }
            if !rows.is_empty() {
                let rows = context.backend.upload(rows, weight.inputs);
                parts.push(context.loader.rotate(rows, weight.input_basis));
            }
        }
        Ok(Self { tokens, parts })
    }

    async fn predict(
        &self,
        context: &Context<'_>,
        inputs: &Matrix,
        rows: Range<usize>,
    ) -> Result<Vec<Prediction>> {
        let backend = context.backend;
        let mut logits = backend.zeros(rows.len(), self.tokens.len());
        let mut start = 0;
        for part in &self.parts {
            backend.gemm_to(
                context.tuning.accuracy,
                logits.part_mut(0..rows.len(), start..start + part.rows),
                Update::Set,
                inputs.view().rows(rows.clone()),
                part.view().transposed(),
            );
            start += part.rows;
        }
        let logits = backend.read(&logits).await?;
        let by_position = logits.chunks(self.tokens.len());
        Ok(by_position.map(|logits| self.likeliest(logits)).collect())
    }

    fn likeliest(&self, logits: &[f32]) -> Prediction {
        // The best come first, so that most logits need comparing only with the last.
        let mut best = [(0, f32::MIN); SUCCESSORS];
        for (&token, &logit) in self.tokens.iter().zip(logits) {
            if logit > best[SUCCESSORS - 1].1 {
                let place = best.partition_point(|&(_, other)| other >= logit);
                best.copy_within(place..SUCCESSORS - 1, place + 1);
                best[place] = (token, logit);
            }
        }
        let (_, top) = best[0];
        let weights = best.map(|(token, logit)| (token, (logit - top).exp()));
        let total: f32 = weights.iter().map(|(_, weight)| weight).sum();
        weights.map(|(token, weight)| (token, weight / total))
    }
}

/// One occurrence of a phrase. Sorting brings those of a phrase together.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Sighting {
    key: u32,
    len: usize,
    /// The phrase ends here, counted through all of the windows.
    position: usize,
}

impl Sighting {
    fn new(phrase: &[u32], position: usize) -> Self {
        Self {
            key: Successors::key(phrase),
            len: phrase.len(),
            position,
        }
    }
}

/// Exactly `capacity` entries, for the phrases that are worth most. Any that are left over come first, as zeros.
fn entries(
    mut sightings: Vec<Sighting>,
    predictions: &[Prediction],
    capacity: usize,
) -> Vec<Entry> {
    sightings.sort_unstable();
    let phrases = || sightings.chunk_by(|a, b| a.key == b.key);
    // Of two phrases that were seen as often, the shorter is likelier to come again.
    let worth = |seen: &[Sighting]| LONGEST_PHRASE * seen.len() - seen[0].len;
    let count_above = |least: usize| phrases().filter(|seen| worth(seen) > least).count();
    let mut least = 0;
    while count_above(least) > capacity {
        least += 1;
    }

    // Those that are worth just the least share the room that the others leave.
    let mut room = capacity - count_above(least);
    let mut entries = Vec::new();
    for seen in phrases().filter(|seen| worth(seen) >= least) {
        if worth(seen) == least {
            let Some(left) = room.checked_sub(1) else {
                continue;
            };
            room = left;
        }
        let mut chances = Chances::default();
        for &(token, chance) in seen.iter().flat_map(|seen| &predictions[seen.position]) {
            chances.add(token, chance);
        }
        entries.push(Successors::entry(seen[0].key, seen.len(), chances));
    }
    [vec![Entry::default(); room], entries].concat()
}
