//! Chooses the next token.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use crate::simd::{exp, largest, sum, vectorized};
use crate::text::Sampling;

/// Tokens are passed over in runs of this many, by the run's largest logit or its total weight.
const RUN: usize = 64;

/// Lowers the logits of the tokens that would repeat what is `written`, and of those that are never to be chosen.
pub fn discourage(logits: &mut [f32], sampling: &Sampling, written: &[&[u32]]) {
    let Sampling {
        repetition_penalty: penalty,
        no_repeat_ngram_size: run_len,
        ..
    } = *sampling;
    let mut banned = sampling.suppress_tokens.clone();
    if penalty != 1.0 {
        let mut distinct = written.concat();
        distinct.sort_unstable();
        distinct.dedup();
        for token in distinct {
            let logit = &mut logits[token as usize];
            *logit = if *logit < 0.0 {
                *logit * penalty
            } else {
                *logit / penalty
            };
        }
    }
    if run_len > 0 {
        let written = written.concat();
        let runs = written.windows(run_len).filter_map(<[u32]>::split_last);
        banned.extend(
            runs.filter(|(_, start)| written.ends_with(start))
                .map(|(last, _)| last),
        );
    }
    for token in banned {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = f32::MIN;
        }
    }
}

/// Draws from the softmax of `logits / temperature`, among the top-k, then the top-p, and then those above min-p.
/// At a temperature of zero it takes the largest.
pub fn sample(logits: &mut [f32], sampling: &Sampling, random: &mut ChaCha8Rng) -> u32 {
    let Sampling {
        temperature,
        top_k,
        top_p,
        min_p,
        ..
    } = *sampling;
    let mut tops = Vec::with_capacity(logits.len().div_ceil(RUN));
    vectorized!(for run in logits.chunks(RUN) {
        tops.push(largest(run));
    });
    let top = largest(&tops);
    let first = tops.iter().position(|&logit| logit == top).unwrap_or(0) * RUN;
    let best = (first
        + logits[first..]
            .iter()
            .position(|&logit| logit == top)
            .unwrap_or(0)) as u32;
    if temperature == 0.0 {
        return best;
    }
    let inverse = temperature.recip().min(f32::MAX);
    let mut totals = Vec::with_capacity(tops.len());
    vectorized!({
        for run in logits.chunks_mut(RUN) {
            run.iter_mut().for_each(
                #[inline(always)]
                |logit| *logit = exp((*logit - top) * inverse),
            );
            totals.push(sum(run));
        }
    });
    let (weights, total, chance) = (&*logits, sum(&totals), random.random::<f32>());
    if top_k == 0 && top_p == 1.0 && min_p == 0.0 {
        let mut remaining = chance * total;
        let Some(run) = draw(totals.into_iter(), &mut remaining) else {
            return best;
        };
        return draw(weights[run * RUN..].iter().copied(), &mut remaining)
            .map_or(best, |index| (run * RUN + index) as u32);
    }
    tops.iter_mut()
        .for_each(|logit| *logit = exp((*logit - top) * inverse));
    let mut kept = likeliest(weights, &tops, total, top_k, top_p);
    // The likeliest token has a weight of one.
    kept.retain(|&(weight, _)| weight >= min_p);
    let mut remaining = chance * kept.iter().map(|(weight, _)| weight).sum::<f32>();
    draw(kept.iter().map(|&(weight, _)| weight), &mut remaining).map_or(best, |index| kept[index].1)
}

/// The place of the weight within which `remaining` runs out.
fn draw(mut weights: impl Iterator<Item = f32>, remaining: &mut f32) -> Option<usize> {
    weights.position(|weight| {
        *remaining < weight || {
            *remaining -= weight;
            false
        }
    })
}

/// The weights and tokens that top-k and top-p leave. A floor is lowered until enough pass it, so that few are sorted.
fn likeliest(
    weights: &[f32],
    tops: &[f32],
    total: f32,
    top_k: usize,
    top_p: f32,
) -> Vec<(f32, u32)> {
    let (mut kept, mut floor) = (Vec::new(), 1.0_f32);
    let weigh = |kept: &[(f32, u32)]| kept.iter().map(|(weight, _)| weight).sum::<f32>();
    while floor > 0.0
        && if top_k > 0 {
            kept.len() < top_k
        } else {
            weigh(&kept) < top_p * total
        }
    {
        floor = if floor < 1e-12 { 0.0 } else { floor / 8.0 };
        kept.clear();
        for (run, weights) in weights
            .chunks(RUN)
            .enumerate()
            .filter(|&(run, _)| tops[run] >= floor)
        {
            kept.extend(
                weights
                    .iter()
                    .copied()
                    .zip((run * RUN) as u32..)
                    .filter(|&(weight, _)| weight >= floor),
            );
        }
    }
    kept.sort_unstable_by_key(|&(weight, token)| {
        u64::from(!weight.to_bits()) << 32 | u64::from(token)
    });
    kept.truncate(if top_k > 0 { top_k } else { usize::MAX });
    let mut wanted = top_p * if top_k > 0 { weigh(&kept) } else { total };
    kept.truncate(
        draw(kept.iter().map(|&(weight, _)| weight), &mut wanted)
            .map_or(usize::MAX, |last| last + 1),
    );
    kept
}
