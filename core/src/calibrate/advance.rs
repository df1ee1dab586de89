//! The fourth stage: takes every window to the end of a block that has been solved.

use super::Context;
use super::calibrator::Programs;
use super::lanes::{Lane, Lanes};
use super::windows::{Window, WindowSet};
use crate::Result;
use crate::backend::Backend;
use crate::graph::{Block, Signal};

pub async fn advance(
    context: &Context<'_>,
    programs: Programs,
    block: &Block,
    windows: &mut WindowSet<'_>,
    lanes: &mut Lanes<'_>,
) -> Result<()> {
    let network = &context.plan.network;
    let inputs = &context.dataset.windows;
    let ends_in_codes = network.output_of(block.nodes) == Some(Signal::Codes);
    let is_last = network
        .blocks()
        .last()
        .is_some_and(|last| last.nodes == block.nodes);

    let visit = |lane: &mut Lane, index: usize, window: &mut Window| {
        programs.quantized.run_block(
            &mut lane.quantized,
            &mut window.quantized,
            block,
            Some(&mut lane.monitor),
        );
        if ends_in_codes {
            hand_over_codes(
                programs.quantized.backend(),
                window,
                inputs[index].codebooks,
            );
        } else if is_last {
            // A head gets no drift correction, which would spoil a table that also embeds.
            window.float = None;
        } else if let Some(float) = &mut window.float {
            programs
                .float
                .run_block(&mut lane.float, float, block, None);
        }
    };
    lanes.each(windows, visit, drop).await
}

/// If the quantized encoder picks another entry of a codebook, no decoder can undo that. So both models go on from the
/// quantized encoder's choice.
fn hand_over_codes(backend: &dyn Backend, window: &mut Window, codebooks: Option<usize>) {
    let codes = window.quantized.output();
    let used = codebooks.unwrap_or(codes.cols).min(codes.cols);
    window.quantized = window
        .quantized
        .with_output(backend.copy(codes.view().cols(0..used)));
    if let Some(float) = &mut window.float {
        *float = window.quantized.clone();
    }
}
