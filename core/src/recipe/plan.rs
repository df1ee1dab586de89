//! A recipe resolved against one model: the graph to run, and the format of everything in it.

use std::collections::HashMap;
use std::rc::Rc;

use super::{Observer, QuantType, Recipe, Rule, nearest};
use crate::graph::{Bounds, Graph, Node, Op, OpKind, WeightId};
use crate::models::{Hadamards, ModelConfig, Transforms};
use crate::quant::{BlockSize, KvFormat, Precision, WeightBits, WeightFormat};
use crate::{Result, ensure, error};

/// What the rules settled on for one node.
#[derive(Clone, Debug)]
pub struct Choice {
    /// Of the node's inputs and outputs.
    pub precision: Precision,
    pub observer: Observer,
    pub symmetric: bool,
    /// For a cache.
    pub kv: Option<KvFormat>,
    /// For a node with a weight.
    pub format: Option<WeightFormat>,
    /// The rule that chose the type or, for a cache, its format.
    pub origin: String,
    /// Whether a budget may change the format: it is a linear layer's, and no rule selected it.
    pub open: bool,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub config: ModelConfig,
    /// Self-contained, and without the preset rules that match nothing here.
    pub recipe: Recipe,
    pub transforms: Transforms,
    pub graph: Rc<Graph>,
    /// One for each node.
    pub choices: Vec<Choice>,
}

impl Plan {
    /// The plan for a new file, with today's defaults for all that the recipe leaves open.
    pub fn new(config: &ModelConfig, recipe: &Recipe) -> Result<Self> {
        let recipe = &mut recipe.clone();
        if config.codec().is_ok() && recipe.budget_is_preset {
            // The mean that `auto` spends suits language models. A codec gets blocks throughout, and its own rule.
            (recipe.budget, recipe.default) = (None, recipe.default.clone().block(BlockSize::B16));
            let for_codec = Recipe::preset("mimi-w4-conv8")?
                .rules
                .pop()
                .expect("it ends with the decoder's rule");
            let first_of_users = recipe
                .rules
                .iter()
                .take_while(|rule| rule.from_preset)
                .count();
            recipe.rules.insert(first_of_users, for_codec);
        }
        // Written into the recipe, so that an artifact does not depend on a later release's default.
        let narrow = recipe
            .default
            .quant_type
            .is_some_and(|quant_type| quant_type.precision() == Precision::Uint8);
        recipe.default.kv.get_or_insert(if narrow {
            KvFormat::Int8
        } else {
            config.default_kv()
        });
        let keys_gain = recipe
            .rules
            .iter()
            .chain([&recipe.default])
            .any(|rule| rule.kv == Some(KvFormat::Int8));
        let transforms = Transforms {
            rotate_residual: recipe.rotation.residual.unwrap_or(true),
            rotate_feed_forward: recipe.rotation.feed_forward.unwrap_or(true),
            rotate_keys: recipe.rotation.keys.unwrap_or(keys_gain),
            separate_gains: !recipe.rotation.fold_gains.unwrap_or(false),
            share_table: true,
            hadamards: Hadamards::default(),
        };
        Self::with_transforms(config, recipe, transforms)
    }

    /// The plan of a file, whose manifest leaves nothing open.
    pub fn with_transforms(
        config: &ModelConfig,
        recipe: &Recipe,
        transforms: Transforms,
    ) -> Result<Self> {
        check_shape(recipe)?;
        ensure!(
            recipe.default.kv.is_some(),
            Recipe,
            "the recipe names no cache"
        );
        let mut plan = Self::resolve(config, recipe, transforms)?;
        if plan.graph.is_tied()
            && plan.choices[0].format != plan.choices[plan.choices.len() - 1].format
        {
            // One table can't be in two formats.
            plan = Self::resolve(
                config,
                recipe,
                Transforms {
                    share_table: false,
                    ..plan.transforms
                },
            )?;
        }
        plan.drop_idle_rules()?;
        plan.check_attention()?;
        plan.insert_conversions();
        Ok(plan)
    }

    pub fn format(&self, weight: WeightId) -> WeightFormat {
        self.weight_choice(weight)
            .format
            .expect("a node with a weight has a format")
    }

    pub fn weight_choice(&self, weight: WeightId) -> &Choice {
        &self.choices[self
            .graph
            .nodes
            .iter()
            .position(|node| node.weight() == Some(weight))
            .expect("it is used")]
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&Node, &Choice)> {
        self.graph.nodes.iter().zip(&self.choices)
    }

    /// Each weight once, in the order that calibration finishes them: a tied table counts as the head.
    pub fn weights(&self) -> impl Iterator<Item = (WeightId, &Node, &Choice)> {
        self.nodes()
            .skip(self.graph.is_tied().into())
            .filter_map(|(node, choice)| Some((node.weight()?, node, choice)))
    }

    fn resolve(config: &ModelConfig, recipe: &Recipe, transforms: Transforms) -> Result<Self> {
        let graph = config.graph(&transforms);
        let mut rules: Vec<&Rule> = recipe.rules.iter().collect();
        // The sort is stable, so of two rules with one priority the later still wins.
        rules.sort_by_key(|rule| rule.priority);
        let default = recipe.default.over(&Rule {
            origin: recipe.default.origin.clone(),
            ..Rule::default()
        });
        let choices = graph
            .nodes
            .iter()
            .map(|node| choose(&graph, node, &default, &rules))
            .collect::<Result<_>>()?;
        Ok(Self {
            config: config.clone(),
            recipe: recipe.clone(),
            transforms,
            graph: Rc::new(graph),
            choices,
        })
    }

    fn drop_idle_rules(&mut self) -> Result<()> {
        let graph = &self.graph;
        let selected = |rule: &Rule| -> Vec<&Node> {
            graph
                .nodes
                .iter()
                .filter(|node| {
                    graph
                        .kind(node)
                        .is_some_and(|kind| rule.selects(kind, &node.path))
                })
                .collect()
        };
        for rule in self.recipe.rules.iter().filter(|rule| !rule.from_preset) {
            let (origin, nodes) = (&rule.origin, selected(rule));
            if nodes.is_empty() {
                let wanted = rule.path.clone().map(String::from).unwrap_or_default();
                let nearest = nearest(&wanted, graph.nodes.iter().map(|node| node.path.as_str()));
                return Err(error!(
                    Recipe,
                    "{origin}: this rule matches nothing. The nearest paths are {nearest}."
                ));
            }
            ensure!(
                rule.kv.is_none() || nodes.iter().any(|node| matches!(node.op, Op::Cache { .. })),
                Recipe,
                "{origin}: this rule sets `kv` but selects no cache. Use op = \"kv-cache\"."
            );
            ensure!(
                !rule.sets_format()
                    || nodes
                        .iter()
                        .any(|node| !matches!(node.op, Op::Cache { .. })),
                Recipe,
                "{origin}: a cache has no type. Set kv = \"int8\", \"int8-per-token\" or \"int16\"."
            );
            ensure!(
                (rule.granularity.is_none() && rule.block.is_none())
                    || nodes.iter().any(|node| is_trained(graph, node)),
                Recipe,
                "{origin}: this rule sets a granularity but selects none of the model's weights"
            );
        }
        self.recipe
            .rules
            .retain(|rule| !rule.from_preset || !selected(rule).is_empty());
        Ok(())
    }

    fn check_attention(&self) -> Result<()> {
        let kv_of = |edge| {
            self.nodes()
                .find(|(node, _)| node.output == edge)
                .and_then(|(_, choice)| choice.kv)
        };
        for (node, choice) in self
            .nodes()
            .filter(|(node, _)| matches!(node.op, Op::Attention { .. }))
        {
            for kv in node.inputs[1..].iter().filter_map(|&edge| kv_of(edge)) {
                ensure!(
                    matches!(
                        (choice.precision, kv),
                        (Precision::Uint16, _)
                            | (_, KvFormat::Int8)
                            | (Precision::Fp16, KvFormat::Int16)
                    ),
                    Recipe,
                    "{}: {}: the HTP needs 16-bit attention for this cache. Add a rule with op = \"attention\" and \
                     type = \"16a8w\", or use kv = \"int8\".",
                    choice.origin,
                    node.path
                );
            }
        }
        Ok(())
    }

    /// Gives each node inputs of its own precision. Caches convert what they store themselves.
    fn insert_conversions(&mut self) {
        let graph = Rc::make_mut(&mut self.graph);
        let nodes = std::mem::take(&mut graph.nodes)
            .into_iter()
            .zip(std::mem::take(&mut self.choices));
        let (mut made_as, mut converted) = (HashMap::new(), HashMap::new());
        for (mut node, choice) in nodes {
            for input in &mut node.inputs {
                if choice.kv.is_some()
                    || made_as
                        .get(input)
                        .is_none_or(|&precision| precision == choice.precision)
                {
                    continue;
                }
                // By block, so that no edge but a block's output outlives the block.
                *input = *converted
                    .entry((*input, choice.precision, node.block))
                    .or_insert_with(|| {
                        let path =
                            format!("{}.as_{:?}", graph.edges[*input].name, choice.precision)
                                .to_lowercase();
                        let path = if graph.producer(*input).block == node.block {
                            path
                        } else {
                            format!("{path}.next")
                        };
                        self.choices.push(Choice {
                            format: None,
                            open: false,
                            ..choice.clone()
                        });
                        graph.add_node(node.block, path, Op::Convert, &[*input])
                    });
            }
            if choice.kv.is_none() {
                made_as.insert(node.output, choice.precision);
            }
            match &mut graph.edges[node.output].bounds {
                Bounds::Within(input) | Bounds::Same(input) => *input = node.inputs[0],
                bounds @ Bounds::Observed if choice.symmetric => *bounds = Bounds::Symmetric,
                _ => {}
            }
            graph.nodes.push(node);
            self.choices.push(choice);
        }
    }
}

/// Whether the node's weight comes from the checkpoint.
fn is_trained(graph: &Graph, node: &Node) -> bool {
    node.weight()
        .is_some_and(|weight| graph.weights[weight].source.is_some())
}

fn check_shape(recipe: &Recipe) -> Result<()> {
    let default = &recipe.default;
    let plain = default.op.is_empty() && default.path.is_none() && default.priority == 0;
    ensure!(
        plain,
        Recipe,
        "{}: the default applies to everything. Put op, path and priority in a [[rule]].",
        default.origin
    );
    for rule in &recipe.rules {
        ensure!(
            !rule.op.is_empty() || rule.path.is_some(),
            Recipe,
            "{}: a rule needs `op` or `path`",
            rule.origin
        );
        ensure!(
            rule.sets_something(),
            Recipe,
            "{}: this rule sets nothing. Give it a type, or remove it.",
            rule.origin
        );
    }
    Ok(())
}

fn choose(graph: &Graph, node: &Node, default: &Rule, rules: &[&Rule]) -> Result<Choice> {
    let kind = graph.kind(node).expect("conversions are inserted later");
    let rules: Vec<_> = rules
        .iter()
        .filter(|rule| rule.selects(kind, &node.path))
        .collect();
    let settings = rules
        .iter()
        .fold(default.clone(), |settings, rule| rule.over(&settings));
    let quant_type: QuantType = settings.quant_type.ok_or_else(|| {
        error!(
            Recipe,
            "{}: a recipe needs `extends = \"PRESET\"`, or a [default] with a type", default.origin
        )
    })?;
    // Eight bits can't tell a codebook's best entries apart.
    let quant_type = if kind == OpKind::Codebook {
        quant_type.with_16_bit_activations()
    } else {
        quant_type
    };
    let mut choice = Choice {
        precision: quant_type.precision(),
        observer: settings.observer.unwrap_or_default(),
        symmetric: settings.symmetric.unwrap_or(false),
        kv: None,
        format: None,
        origin: settings.origin.clone(),
        open: kind == OpKind::Linear && !rules.iter().any(|rule| rule.sets_format()),
    };
    if kind == OpKind::KvCache {
        let kv = settings.kv.expect("the default has one");
        let rule = rules.iter().rfind(|rule| rule.kv.is_some());
        (choice.kv, choice.precision) = (Some(kv), kv.precision());
        choice.origin = rule.map_or(&default.origin, |rule| &rule.origin).clone();
    }
    if let Some(weight) = node.weight() {
        choice.format = Some(match (is_trained(graph, node), choice.precision) {
            // Gains and rotations are small, and as precise as the activations allow.
            (false, Precision::Uint8) => WeightFormat::PerChannel(WeightBits::Eight),
            (false, Precision::Uint16) => WeightFormat::PerChannel(WeightBits::Sixteen),
            (false, Precision::Fp16) => WeightFormat::Half,
            _ => (settings.weight_format(quant_type, graph.weights[weight].inputs))
                .map_err(|error| error.at(&node.path).at(&settings.origin))?,
        });
    }
    Ok(choice)
}
