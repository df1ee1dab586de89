//! Finds the activations that pass their static range.

use crate::Result;
use crate::artifact::Artifact;
use crate::graph::{Block, Bounds, EdgeId, Node};
use crate::interpreter::{Activations, Monitor, Observation, Program, Stream, Watched};
use crate::quant::Encoding;
use crate::report::Clipping;

/// Takes windows through a block of the simulator, and adds to `clipping` what its edges held.
pub(super) async fn run_and_note(
    artifact: &Artifact,
    program: &Program,
    block: &Block,
    windows: &mut [Activations],
    clipping: &mut Clipping,
) -> Result<()> {
    let backend = program.backend();
    let edges = program.network()[block.nodes].iter().flat_map(Node::edges);
    let watched = Vec::from_iter(edges.map(|edge| Watched {
        edge,
        counted_windows: 0,
    }));
    let monitors = backend.side_by_side(windows, |window| {
        let mut monitor = Monitor::new(backend, &watched, 1);
        program.run_block(&mut Stream::default(), window, block, Some(&mut monitor));
        monitor
    });
    let observations = Monitor::finish(backend, &monitors).await?;
    for Watched { edge, .. } in watched {
        let Some(ratio) = ratio_to_range(artifact, edge, &observations[&edge]) else {
            continue;
        };
        clipping.edges += 1;
        clipping.clipped_edges += usize::from(ratio > 1.0);
        if ratio > clipping.worst_ratio {
            clipping.worst_ratio = ratio;
            clipping.worst_edge = Some(program.network()[edge].name.clone());
        }
    }
    Ok(())
}

/// An edge's furthest value as a multiple of its range, unless the edge can't clip. It is finite, as JSON needs.
fn ratio_to_range(artifact: &Artifact, edge: EdgeId, observation: &Observation) -> Option<f32> {
    let network = &artifact.plan.network;
    let Encoding::Affine(grid) = artifact.encodings.edge(edge) else {
        return None;
    };
    if network[edge].bounds == Bounds::Unit {
        return None;
    }
    let Some(seen) = observation.extremes() else {
        return Some(f32::MAX);
    };
    // A value within one step of the range is only rounded.
    let (lowest, highest) = grid.range();
    let mut ratio = seen.high / (highest + grid.scale());
    // An ELU makes all low values alike, so clipping them loses nothing.
    if !network.only_feeds_elu(edge) {
        ratio = ratio.max(seen.low / (lowest - grid.scale()));
    }
    Some(ratio.min(f32::MAX))
}
