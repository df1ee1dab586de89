//! Estimates how fast a language model will be on a chip, by the timing model in QNN's compiler.
//!
//! It prices the graphs that [`crate::compile`] would build, one block at a time. The figures leave out the host, the
//! calls to the NPU, and heat.

use std::collections::HashMap;

use hexquant_core::export::onnx::{self, Quantized, Shape};
use hexquant_core::graph::{Op, Span};
use hexquant_core::recipe::Plan;
use hexquant_core::{Result, ensure};
use serde::Serialize;

use crate::layout::{Layout, ShardLayout, fastest_fit};
use crate::timing::Pricing;
use crate::{CompileOptions, Runtime, Soc};

/// Unless a length is given, the prompt has this many tokens, or half of the context if that is less.
const DEFAULT_PROMPT_TOKENS: usize = 512;

#[derive(Clone, Debug, Serialize)]
pub struct Estimate {
    pub soc: &'static str,
    /// QNN can't price every chip. If it can't price this one, the times are scaled from those of this other chip.
    pub scaled_from: Option<&'static str>,
    /// If no speed is published for this chip either, it is taken to be as fast as this nearest one.
    pub taken_as: Option<&'static str>,
    pub context: usize,
    pub prompt_tokens: usize,
    /// The time to read the prompt, and to score the reply's first token.
    pub first_token_ms: f64,
    /// The time of one step of the reply, just after the prompt.
    pub step_ms: f64,
    /// How many tokens such a step takes. All but one of them are guesses.
    pub step_rows: usize,
    /// The speed of a reply if no guess is right.
    pub tokens_per_second: f64,
    /// The weights on the NPU, the host's embedding table, and the caches.
    pub memory_bytes: u64,
}

/// The time of a reply's step, from a plan alone. A device can have no better estimate, since QNN prices graphs only on
/// x86-64 Linux.
#[derive(Clone, Debug, Serialize)]
pub struct RoughEstimate {
    /// The chip that the time is for. If it can't be scaled to the one that was asked for, this is the QCS9100.
    pub soc: &'static str,
    pub step_ms: f64,
}

impl RoughEstimate {
    /// A codec has none.
    pub fn new(plan: &Plan, soc: Soc) -> Option<Self> {
        /// The plan's own estimate is for this chip.
        const FITTED: &str = "QCS9100";
        let step_ms = plan.estimated_step_ms()?;
        Some(match Pricing::of(soc) {
            Ok(pricing) if pricing.priced.part == FITTED => Self {
                soc: soc.part,
                step_ms: pricing.step_factor * step_ms,
            },
            _ => Self {
                soc: FITTED,
                step_ms,
            },
        })
    }
}

/// Estimates one model on one chip. It remembers each price, so a second estimate is quick.
pub struct Estimator<'a> {
    runtime: &'a Runtime,
    model: &'a dyn Quantized,
    soc: Soc,
    pricing: Pricing,
    layout: Layout,
    /// Most of a model's blocks are alike, so each kind is priced only once for each shape.
    prices: HashMap<String, f64>,
}

impl<'a> Estimator<'a> {
    pub fn new(
        runtime: &'a Runtime,
        model: &'a dyn Quantized,
        soc: Soc,
        options: CompileOptions,
    ) -> Result<Self> {
        let config = &model.plan().config;
        config.language().map_err(|error| error.at(model.name()))?;
        Ok(Self {
            runtime,
            model,
            soc,
            pricing: Pricing::of(soc)?,
            layout: options.resolve(model)?,
            prices: HashMap::new(),
        })
    }

    /// `on_progress` is told the share that is done.
    pub async fn estimate(
        &mut self,
        prompt_tokens: Option<usize>,
        on_progress: &dyn Fn(f32),
    ) -> Result<Estimate> {
        let plan = self.model.plan();
        let context = self.layout.shards[0].shapes[0].past;
        let prompt_tokens = prompt_tokens.unwrap_or(DEFAULT_PROMPT_TOKENS.min(context / 2));
        ensure!(
            (1..context).contains(&prompt_tokens),
            Input,
            "the prompt must have from 1 to {} tokens in a context of {context}, not {prompt_tokens}",
            context - 1
        );

        let mut first_token_ms = 0.0;
        let mut step_ms = 0.0;
        let segments = plan.network.all_segments();
        for (index, &segment) in segments.iter().enumerate() {
            on_progress(index as f32 / segments.len() as f32);
            let shard = self
                .layout
                .shards
                .iter()
                .find(|shard| shard.nodes.contains(segment.start));
            let shard = shard.expect("every node is in a shard");
            let step = shape_for(shard, prompt_tokens, 1);
            for shape in prompt_steps(plan, shard, prompt_tokens) {
                first_token_ms +=
                    self.pricing.prompt_factor * self.milliseconds(segment, shape).await?;
            }
            step_ms += self.pricing.step_factor * self.milliseconds(segment, step).await?;
        }
        let first = &self.layout.shards[0];
        let priced = self.pricing.priced;
        Ok(Estimate {
            soc: self.soc.part,
            scaled_from: (priced != self.soc).then_some(priced.part),
            taken_as: self.pricing.taken_as,
            context,
            prompt_tokens,
            first_token_ms,
            step_ms,
            step_rows: shape_for(first, prompt_tokens, 1).tokens,
            tokens_per_second: 1000.0 / step_ms,
            memory_bytes: memory_bytes(plan, &first.shapes),
        })
    }

    async fn milliseconds(&mut self, nodes: Span, shape: Shape) -> Result<f64> {
        let kind = format!("{shape:?}{}", describe(self.model.plan(), nodes));
        if let Some(&known) = self.prices.get(&kind) {
            return Ok(known);
        }
        let lowered = onnx::lower(self.model, nodes, shape).await?;
        let milliseconds = self.runtime.price(&lowered.model, self.pricing.priced)?;
        self.prices.insert(kind, milliseconds);
        Ok(milliseconds)
    }
}

fn shape_for(shard: &ShardLayout, position: usize, count: usize) -> Shape {
    shard.shapes[fastest_fit(&shard.shapes, position, count)]
}

/// The graphs of one shard that the runner takes a prompt through.
fn prompt_steps(plan: &Plan, shard: &ShardLayout, tokens: usize) -> Vec<Shape> {
    let has_cache = plan.network[shard.nodes]
        .iter()
        .any(|node| matches!(node.op, Op::Cache { .. } | Op::History { .. }));
    if !has_cache {
        // Only the last token's logits are read.
        return vec![shape_for(shard, 0, 1)];
    }
    let width = shard.shapes[0].tokens;
    let starts = (0..tokens).step_by(width);
    starts
        .map(|start| shape_for(shard, start, width.min(tokens - start)))
        .collect()
}

fn memory_bytes(plan: &Plan, shapes: &[Shape]) -> u64 {
    // The file's size plays no part in the figures that are read here.
    let summary = plan.summary(0);
    let weights =
        summary.device_memory_bytes - summary.kv_bytes_per_position * summary.context as u64;
    // The shapes are sorted by their context, and each context has a cache.
    let mut contexts = Vec::from_iter(shapes.iter().map(|shape| shape.past as u64));
    contexts.dedup();
    weights + summary.kv_bytes_per_position * contexts.into_iter().sum::<u64>()
}

/// All about some nodes that bears on their time: their operators, sizes and formats.
fn describe(plan: &Plan, nodes: Span) -> String {
    let mut description = String::new();
    // An entry only names the input, which any other block has too.
    for (node, choice) in plan
        .nodes_in(nodes)
        .filter(|(node, _)| !node.inputs.is_empty())
    {
        let op = std::mem::discriminant(&node.op);
        let width = plan.network[node.output].width;
        let mask = match node.op {
            Op::Cache { mask, .. } => Some(mask),
            _ => None,
        };
        description += &format!(
            "{:?}",
            (op, width, mask, choice.precision, choice.format, choice.kv)
        );
    }
    description
}
