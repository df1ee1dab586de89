//! What the host gives a graph.

use super::{Activations, Program, WeightSource};
use crate::Result;
use crate::graph::{Graph, Network};

#[derive(Clone)]
pub enum Input {
    Tokens(Vec<u32>),
    /// These fill whole frames.
    Samples(Vec<f32>),
}

impl Input {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Tokens(tokens) => bytemuck::cast_slice(tokens),
            Self::Samples(samples) => bytemuck::cast_slice(samples),
        }
    }

    /// How many positions it has as the input of a network's first graph.
    pub fn positions(&self, network: &Network) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::Samples(samples) => samples.len() / network.rate_of(network.first_graph()),
        }
    }

    /// Its first `positions`, or all of it if it is shorter.
    pub fn first(&self, network: &Network, positions: usize) -> Self {
        let positions = positions.min(self.positions(network));
        let rows = positions * network.rate_of(network.first_graph());
        match self {
            Self::Tokens(tokens) => Self::Tokens(tokens[..rows].into()),
            Self::Samples(samples) => Self::Samples(samples[..rows].into()),
        }
    }

    /// Starts it through `graph` at `position`. Tokens are looked up in the table that `source` has.
    pub async fn start(
        &self,
        program: &Program,
        source: &dyn WeightSource,
        graph: &Graph,
        position: usize,
    ) -> Result<Activations> {
        let values = match self {
            Self::Tokens(tokens) => {
                let table = graph.table().expect("the graph reads tokens");
                source.embed(program, table, tokens).await?
            }
            Self::Samples(samples) => program.backend().upload(samples.clone(), 1),
        };
        Ok(program.start(graph, position, vec![values]))
    }
}
