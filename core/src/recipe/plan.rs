//! A recipe resolved against one model: the network to run, and the format of everything in it.

use std::sync::Arc;

use super::choice::{Choice, choose};
use super::{QuantType, Recipe, Rule, checks, conversions};
use crate::graph::{Network, Node, NodeId, Op, Span, WeightId};
use crate::models::{Hadamards, ModelConfig, RecipeDefaults, Transforms};
use crate::order::sort_by_key;
use crate::quant::{BlockSize, KvFormat, Precision, WeightFormat};
use crate::{Result, ensure};

#[derive(Clone, Debug)]
pub struct Plan {
    pub config: ModelConfig,
    /// The recipe is self-contained, and lacks the preset rules that match nothing here.
    pub recipe: Recipe,
    pub transforms: Transforms,
    pub network: Arc<Network>,
    /// There is one for each node.
    choices: Vec<Choice>,
}

impl Plan {
    /// The plan for a new file. Today's defaults fill all that the recipe leaves open, and are written into it, so
    /// that the file does not depend on a later release's.
    pub fn new(config: &ModelConfig, recipe: &Recipe) -> Result<Self> {
        let defaults = config.recipe_defaults();
        ensure!(
            defaults.can_fold_gains || recipe.rotation.fold_gains != Some(true),
            Unsupported,
            "this model has norms on its branches' outputs, so neither rotation.fold_gains nor a learned rotation suits it"
        );
        let mut recipe = recipe.clone();
        if let Some(preset) = defaults.instead_of_budget
            && recipe.budget_is_preset
        {
            replace_budget(&mut recipe, preset)?;
        }
        if recipe.default.kv.is_none() {
            choose_caches(&mut recipe, &defaults)?;
        }
        let plan = Self::with_transforms(config, &recipe, transforms_for(&recipe))?;
        checks::step_limit_has_effect(&plan)?;
        Ok(plan)
    }

    /// The plan of a file, whose manifest leaves nothing open.
    pub fn with_transforms(
        config: &ModelConfig,
        recipe: &Recipe,
        mut transforms: Transforms,
    ) -> Result<Self> {
        checks::rules_are_well_formed(recipe)?;
        ensure!(
            recipe.default.kv.is_some(),
            Recipe,
            "the recipe names no cache"
        );
        let mut network = config.network(&transforms);
        let mut choices = resolve(&network, recipe)?;
        if shares_table_in_two_formats(&network, &choices) {
            transforms.share_table = false;
            network = config.network(&transforms);
            choices = resolve(&network, recipe)?;
        }
        close_half_open_table(&network, &mut choices);
        checks::rules_have_effect(recipe, &network)?;
        checks::attention_reads_its_caches(&network, &choices)?;

        let mut recipe = recipe.clone();
        recipe
            .rules
            .retain(|rule| !rule.from_preset || !checks::selected(rule, &network).is_empty());
        let choices = conversions::insert(&mut network, choices);
        Ok(Self {
            config: config.clone(),
            recipe,
            transforms,
            network: Arc::new(network),
            choices,
        })
    }

    pub fn choice(&self, node: NodeId) -> &Choice {
        &self.choices[node.index()]
    }

    pub fn format(&self, weight: WeightId) -> WeightFormat {
        self.weight_choice(weight)
            .format
            .expect("a node with a weight has a format")
    }

    pub fn weight_choice(&self, weight: WeightId) -> &Choice {
        let owner = self.nodes().find(|(node, _)| node.weight() == Some(weight));
        owner.expect("every weight belongs to a node").1
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&Node, &Choice)> {
        self.nodes_in(self.network.all_nodes())
    }

    pub fn nodes_in(&self, span: Span) -> impl Iterator<Item = (&Node, &Choice)> {
        span.ids().map(|id| (&self.network[id], self.choice(id)))
    }

    /// The precision of each node but the caches.
    pub fn activation_precisions(&self) -> impl Iterator<Item = Precision> {
        let computing = self.choices.iter().filter(|choice| choice.kv.is_none());
        computing.map(|choice| choice.precision)
    }

    /// Each weight once, in the order in which calibration finishes them. A tied table counts as the head.
    pub fn weights(&self) -> impl Iterator<Item = (WeightId, &Node, &Choice)> {
        self.network.graphs.iter().flat_map(move |graph| {
            let is_tied = self.network.is_tied(graph);
            self.nodes_in(graph.nodes)
                .filter_map(move |(node, choice)| match node.op {
                    Op::Embed(_) if is_tied => None,
                    _ => Some((node.weight()?, node, choice)),
                })
        })
    }
}

/// Gives the model's own caches to a recipe whose default names none.
fn choose_caches(recipe: &mut Recipe, defaults: &RecipeDefaults) -> Result<()> {
    let precision = recipe.default.quant_type.map(QuantType::precision);
    // Attention in 8 bits can read only an 8-bit cache.
    if precision == Some(Precision::Uint8) {
        recipe.default.kv = Some(KvFormat::Int8);
        return Ok(());
    }
    recipe.default.kv = Some(defaults.kv);
    for path in defaults.wide_caches.iter().rev() {
        let rule = Rule {
            origin: "the model's default".into(),
            from_preset: true,
            ..Rule::default().path(&regex_lite::escape(path))?
        };
        // It goes first, so that every other rule can overrule it.
        recipe.rules.insert(0, rule.kv(KvFormat::Int16));
    }
    Ok(())
}

/// Gives a model that a preset's budget does not suit 4-bit weights in groups, and the last rule of `preset`.
fn replace_budget(recipe: &mut Recipe, preset: &str) -> Result<()> {
    recipe.budget = None;
    recipe.default = recipe.default.clone().block(BlockSize::B16);
    let own_rule = Recipe::preset(preset)?
        .rules
        .pop()
        .expect("the preset has rules");
    // It goes before the user's rules, so that they can overrule it.
    let first_of_users = recipe
        .rules
        .iter()
        .take_while(|rule| rule.from_preset)
        .count();
    recipe.rules.insert(first_of_users, own_rule);
    Ok(())
}

fn transforms_for(recipe: &Recipe) -> Transforms {
    let mut rules = recipe.rules.iter().chain([&recipe.default]);
    // Only a cache with one 8-bit scale gains from rotated keys.
    let has_static_8_bit_cache = rules.any(|rule| rule.kv == Some(KvFormat::Int8));
    let rotation = &recipe.rotation;
    Transforms {
        rotate_residual: rotation.residual.unwrap_or(true),
        rotate_feed_forward: rotation.feed_forward.unwrap_or(true),
        rotate_keys: rotation.keys.unwrap_or(has_static_8_bit_cache),
        separate_gains: !rotation.fold_gains.unwrap_or(false),
        share_table: true,
        hadamards: Hadamards::default(),
    }
}

fn resolve(network: &Network, recipe: &Recipe) -> Result<Vec<Choice>> {
    let mut rules = Vec::from_iter(&recipe.rules);
    // The sort is stable, so of two rules with one priority the later still wins.
    sort_by_key(&mut rules, |rule| rule.priority);
    let nothing = Rule {
        origin: recipe.default.origin.clone(),
        ..Rule::default()
    };
    let default = recipe.default.over(&nothing);
    network
        .nodes()
        .iter()
        .map(|node| choose(network, node, &default, &rules, recipe.budget))
        .collect()
}

/// A budget may change a tied table only at both of its ends, or it would have to be stored twice.
fn close_half_open_table(network: &Network, choices: &mut [Choice]) {
    for graph in network.graphs.iter().filter(|graph| network.is_tied(graph)) {
        let embedding = network.producer(graph.input().edge).index();
        let head = graph.head.expect("a tied table is a head").index();
        let open = choices[embedding].open && choices[head].open;
        choices[embedding].open = open;
        choices[head].open = open;
    }
}

fn shares_table_in_two_formats(network: &Network, choices: &[Choice]) -> bool {
    network.graphs.iter().any(|graph| {
        let Some(head) = graph.head else { return false };
        let embedding = network.producer(graph.input().edge);
        network.is_tied(graph) && choices[embedding.index()].format != choices[head.index()].format
    })
}
