//! Builds a [`Network`], a node at a time. The builder's calls are also how a model declares the role of each part.

use super::{
    Balance, Block, BlockId, BlockRole, Bounds, CacheKind, Edge, EdgeId, EdgeRole, Extent, Form,
    Function, Graph, KeyBalance, Mask, Network, Node, NodeId, NodeRole, Op, OpKind, Phase, Port,
    Rope, RopeId, Scalable, Search, Signal, Span, Weight, WeightId,
};

/// Spans are worked out when the network is finished, and hold this until then.
const UNPLACED: Span = Span {
    start: NodeId(0),
    end: NodeId(0),
};

/// Start a block, add nodes to it, and end the graph after its last block. Each call that adds a node returns the
/// node's output.
#[derive(Default)]
pub struct Builder {
    network: Network,
    /// The blocks of the graph that is being built.
    blocks: Vec<BlockId>,
}

#[derive(Clone, Copy)]
pub struct AttentionInputs {
    pub queries: EdgeId,
    pub keys: EdgeId,
    pub values: EdgeId,
}

impl Builder {
    pub fn start_block(&mut self, role: BlockRole) {
        self.blocks.push(BlockId(self.network.blocks.len()));
        self.network.blocks.push(Block {
            nodes: UNPLACED,
            role,
        });
    }

    /// The block that new nodes go into.
    pub fn block(&self) -> BlockId {
        *self.blocks.last().expect("a block has been started")
    }

    /// Makes a graph of the blocks that were started since the last one ended.
    pub fn end_graph(&mut self, name: &'static str, inputs: &[Port], output: Port, extent: Extent) {
        self.network.graphs.push(Graph {
            name,
            inputs: inputs.into(),
            output,
            extent,
            nodes: UNPLACED,
            blocks: std::mem::take(&mut self.blocks),
            head: None,
            logit_cap: None,
        });
    }

    pub fn finish(mut self) -> Network {
        let nodes = std::mem::take(&mut self.network.nodes);
        self.network.set_nodes(nodes);
        self.network
    }

    pub fn edge(&mut self, edge: EdgeId) -> &mut Edge {
        self.network.edge_mut(edge)
    }

    pub fn width(&self, edge: EdgeId) -> usize {
        self.network[edge].width
    }

    pub fn add_weight(&mut self, weight: Weight) -> WeightId {
        self.network.weights.push(weight);
        WeightId(self.network.weights.len() - 1)
    }

    /// The weight of the node that made `output`.
    pub fn weight_of(&self, output: EdgeId) -> WeightId {
        let producer = &self.network[self.network.producer(output)];
        producer.weight().expect("its node has a weight")
    }

    /// An input of tokens, which are looked up in `table`. Their rows start the residual stream.
    pub fn tokens(&mut self, table: WeightId) -> Port {
        let path = self.network[table].name.clone();
        let edge = self.node(&path, Op::Embed(table), &[]);
        self.producer(edge).role = NodeRole::Entry;
        self.edge(edge).role = EdgeRole::Residual;
        Port {
            edge,
            signal: Signal::Tokens { table },
        }
    }

    /// An input of audio, with `frame_len` samples for each position.
    pub fn samples(&mut self, path: &str, frame_len: usize) -> Port {
        let edge = self.node(path, Op::Audio, &[]);
        self.producer(edge).role = NodeRole::Entry;
        self.edge(edge).rate = frame_len;
        Port {
            edge,
            signal: Signal::Samples,
        }
    }

    /// The linear layer that ends a graph in logits.
    pub fn head(&mut self, path: &str, weight: WeightId, input: EdgeId) -> Port {
        let edge = self.node(path, Op::Linear(weight), &[input]);
        let node = self.producer(edge);
        node.role = NodeRole::Head;
        node.kind = Some(OpKind::Head);
        Port {
            edge,
            signal: Signal::Logits,
        }
    }

    /// Says that the linear layer that made `output` ends its branch, but for a norm.
    pub fn declare_normed_writer(&mut self, output: EdgeId) {
        self.producer(output).role = NodeRole::NormedWriter;
    }

    /// Gives the attention that made `output` a cap on its scores.
    pub fn cap_scores(&mut self, output: EdgeId, limit: Option<f32>) {
        if let Op::Attention { cap, .. } = &mut self.producer(output).op {
            *cap = limit;
        }
    }

    /// Adds `update` to the residual stream. A linear layer that made it is a writer.
    pub fn residual(&mut self, path: &str, stream: EdgeId, update: EdgeId) -> EdgeId {
        let maker = self.producer(update);
        if let Op::Linear(_) = maker.op {
            maker.role = NodeRole::Writer;
        }
        let sum = self.node(path, Op::Add, &[stream, update]);
        self.edge(sum).role = EdgeRole::Residual;
        sum
    }

    /// A linear layer, which takes its weight's name.
    pub fn linear(&mut self, weight: Weight, input: EdgeId) -> EdgeId {
        self.weighted(Op::Linear, weight, input)
    }

    /// Adds a weight together with the node that applies it, which takes the weight's name.
    pub fn weighted(&mut self, op: fn(WeightId) -> Op, weight: Weight, input: EdgeId) -> EdgeId {
        let path = weight.name.clone();
        let weight = self.add_weight(weight);
        self.node(&path, op(weight), &[input])
    }

    /// Applies RoPE, as two products and their sum.
    pub fn rope(&mut self, path: &str, rope: &Rope, input: EdgeId) -> EdgeId {
        let rope = self.rope_id(rope);
        let rotary = |phase| Op::Rotary { rope, phase };
        let cosine = self.node(&format!("{path}.cos"), rotary(Phase::Cosine), &[input]);
        let sine = self.node(&format!("{path}.sin"), rotary(Phase::Sine), &[input]);
        self.node(&format!("{path}.sum"), Op::Add, &[cosine, sine])
    }

    /// Attention over a cache, to which each step adds its own keys and values.
    pub fn cached_attention(
        &mut self,
        path: &str,
        inputs: AttentionInputs,
        head_size: usize,
        mask: Mask,
    ) -> EdgeId {
        let cache = |holds| Op::Cache {
            head_size,
            holds,
            mask,
        };
        let keys = self.node(
            &format!("{path}.k_cache"),
            cache(CacheKind::Keys),
            &[inputs.keys],
        );
        let values = self.node(
            &format!("{path}.v_cache"),
            cache(CacheKind::Values),
            &[inputs.values],
        );
        self.attention(
            path,
            AttentionInputs {
                keys,
                values,
                ..inputs
            },
            head_size,
            mask,
        )
    }

    /// Attention over keys and values that are given whole, such as those from another graph's output.
    pub fn attention(
        &mut self,
        path: &str,
        inputs: AttentionInputs,
        head_size: usize,
        mask: Mask,
    ) -> EdgeId {
        // These two are as wide as there are keys, which the graph does not know.
        let scores = self.add_edge(format!("{path}.scores"), 0, Bounds::Scores);
        let probabilities = self.add_edge(format!("{path}.probabilities"), 0, Bounds::Unit);
        let op = Op::Attention {
            head_size,
            mask,
            cap: None,
            scores,
            probabilities,
        };
        self.node(
            &format!("{path}.attention"),
            op,
            &[inputs.queries, inputs.keys, inputs.values],
        )
    }

    /// Codes two latents with `table`, whose form is [`Form::Codebooks`]. See [`Op::Search`].
    pub fn search(&mut self, table: Weight, latents: [EdgeId; 2]) -> Port {
        let path = table.name.clone();
        let first_edge = EdgeId(self.network.edges.len());
        let mut codebooks = 0;
        for entries in table.slices() {
            self.add_edge(
                format!("{path}.{codebooks}.scores"),
                entries.len(),
                Bounds::Observed,
            );
            self.add_edge(
                format!("{path}.{codebooks}.residual"),
                table.inputs,
                Bounds::Observed,
            );
            codebooks += 1;
        }
        let search = Search {
            table: self.add_weight(table),
            codebooks,
            first_edge,
        };
        let edge = self.node(&path, Op::Search(search), &latents);
        Port {
            edge,
            signal: Signal::Codes,
        }
    }

    /// Lets calibration rescale `edge`. The makers and the readers are given by their outputs.
    pub fn allow_balancing(&mut self, edge: EdgeId, makers: &[EdgeId], readers: &[EdgeId]) {
        let balance = Balance {
            edge,
            makers: self.weights_of(makers),
            readers: self.weights_of(readers),
        };
        self.network.balances.push(balance);
    }

    /// Lets calibration move scale from keys into queries. Each is given by the outputs of its makers, in their order.
    pub fn allow_key_balancing(&mut self, queries: &[EdgeId], keys: &[EdgeId], head_size: usize) {
        let scalable = |outputs: &[EdgeId]| Scalable {
            edge: outputs[outputs.len() - 1],
            makers: self.weights_of(outputs),
        };
        let first_maker = &self.network[self.network.producer(keys[0])];
        let balance = KeyBalance {
            queries: scalable(queries),
            keys: scalable(keys),
            head_size,
            heads_share_makers: matches!(first_maker.op, Op::Gain(_)),
        };
        self.network.key_balances.push(balance);
    }

    fn weights_of(&self, outputs: &[EdgeId]) -> Vec<WeightId> {
        outputs
            .iter()
            .map(|&output| self.weight_of(output))
            .collect()
    }

    /// Adds any node. Its output takes the node's path as its name.
    pub fn node(&mut self, path: &str, op: Op, inputs: &[EdgeId]) -> EdgeId {
        let output = self.add_edge(
            path.into(),
            self.output_width(op, inputs),
            output_bounds(op, inputs),
        );
        self.edge(output).rate = self.output_rate(op, inputs);
        self.network.nodes.push(Node {
            path: path.into(),
            op,
            kind: self.kind(op),
            role: NodeRole::Inner,
            inputs: inputs.into(),
            output,
            block: self.block(),
        });
        output
    }

    fn add_edge(&mut self, name: String, width: usize, bounds: Bounds) -> EdgeId {
        self.network.edges.push(Edge {
            name,
            width,
            rate: 1,
            bounds,
            role: EdgeRole::Activation,
        });
        EdgeId(self.network.edges.len() - 1)
    }

    fn producer(&mut self, edge: EdgeId) -> &mut Node {
        let node = self.network.producer(edge);
        &mut self.network.nodes[node.index()]
    }

    /// Layers with equal frequencies share an id, and so share their tables at run time.
    fn rope_id(&mut self, rope: &Rope) -> RopeId {
        let ropes = &mut self.network.ropes;
        if let Some(known) = ropes.iter().position(|known| known == rope) {
            return RopeId(known);
        }
        ropes.push(rope.clone());
        RopeId(ropes.len() - 1)
    }

    fn output_width(&self, op: Op, inputs: &[EdgeId]) -> usize {
        match op {
            Op::Embed(table) | Op::Lookup { table, .. } => self.network[table].inputs,
            Op::Audio => 1,
            Op::Linear(weight) => {
                self.network[weight].outputs / self.network[weight].strides().output
            }
            Op::Search(search) => search.codebooks,
            _ => self.width(inputs[0]),
        }
    }

    fn output_rate(&self, op: Op, inputs: &[EdgeId]) -> usize {
        let input_rate = inputs.first().map_or(1, |&input| self.network[input].rate);
        let Op::Linear(weight) = op else {
            return input_rate;
        };
        let strides = self.network[weight].strides();
        input_rate / strides.input * strides.output
    }

    fn kind(&self, op: Op) -> Option<OpKind> {
        Some(match op {
            Op::Embed(_) => OpKind::Embedding,
            Op::Audio | Op::History { .. } | Op::Earlier { .. } => OpKind::Convolution,
            Op::Gain(weight) if self.network[weight].taps().is_some() => OpKind::Convolution,
            Op::Linear(weight) if self.network[weight].form != Form::Matrix => OpKind::Convolution,
            Op::Linear(weight) if self.network[weight].source.is_some() => OpKind::Linear,
            Op::Linear(_) | Op::Hadamard { .. } => OpKind::Rotation,
            Op::Search(_) | Op::Lookup { .. } => OpKind::Codebook,
            Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::Gain(_) => OpKind::Norm,
            Op::Add | Op::Bias(_) => OpKind::Add,
            Op::Mul => OpKind::Mul,
            Op::Activation(Function::Sigmoid) => OpKind::Sigmoid,
            Op::Activation(_) => OpKind::Activation,
            Op::Rotary { .. } => OpKind::Rope,
            Op::Attention { .. } => OpKind::Attention,
            Op::Cache { .. } => OpKind::KvCache,
            Op::Convert => return None,
        })
    }
}

fn output_bounds(op: Op, inputs: &[EdgeId]) -> Bounds {
    match op {
        Op::Audio | Op::Cache { .. } => Bounds::Symmetric,
        Op::History { .. } | Op::Earlier { .. } => Bounds::Same(inputs[0]),
        Op::Search(_) => Bounds::Codes,
        Op::Activation(Function::Sigmoid) => Bounds::Unit,
        Op::Rotary { .. } => Bounds::Within(inputs[0]),
        _ => Bounds::Observed,
    }
}
