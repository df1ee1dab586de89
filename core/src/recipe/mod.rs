//! Recipes say which part of a model gets which format. docs/recipes.md teaches the format.

mod plan;
mod presets;
mod rule;
mod summary;

use serde::{Deserialize, Serialize};

pub use plan::{Choice, Plan};
pub use presets::preset_names;
pub use rule::{Granularity, Observer, Pattern, QuantType, Rule};
pub use summary::{Summary, TensorSummary};

use crate::quant::KvFormat;
use crate::{Result, ensure, error};

const MAX_RULES: usize = 4096;
/// A stored recipe also holds the rules of the preset that it extends, and those that a budget chose.
const MAX_STORED_RULES: usize = 2 * MAX_RULES;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    /// A preset to start from. Parsing folds it in.
    #[serde(skip_serializing)]
    extends: Option<String>,
    /// Lets measurement choose the formats of the linear layers, within this size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<Budget>,
    #[serde(skip)]
    budget_is_preset: bool,
    pub rotation: Rotation,
    pub default: Rule,
    #[serde(rename = "rule", alias = "rules")]
    pub rules: Vec<Rule>,
}

/// Which of [`crate::models::Transforms`] to apply.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rotation {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub residual: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub feed_forward: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fold_gains: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Budget {
    /// The size of the whole file.
    Bytes(u64),
    /// The mean over the linear layers, scales included.
    BitsPerWeight(f64),
}

impl std::str::FromStr for Budget {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(
            lower
                .find(|c: char| c.is_ascii_alphabetic())
                .unwrap_or(lower.len()),
        );
        let number = number
            .trim()
            .parse::<f64>()
            .ok()
            .filter(|number| *number > 0.0);
        let bytes = |unit: f64| number.map(|number| Self::Bytes((number * unit).round() as u64));
        let budget = match unit {
            "" | "b" => bytes(1.0),
            "kb" => bytes(1e3),
            "mb" => bytes(1e6),
            "gb" => bytes(1e9),
            "bits" => number.map(Self::BitsPerWeight),
            _ => None,
        };
        budget.ok_or_else(|| {
            error!(
                Recipe,
                "{text:?} is not a size. Write it as 91.7MB, 1.2GB or 4.5bits."
            )
        })
    }
}

impl TryFrom<String> for Budget {
    type Error = crate::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Budget> for String {
    fn from(budget: Budget) -> Self {
        match budget {
            Budget::Bytes(bytes) => format!("{}MB", bytes as f64 / 1e6),
            Budget::BitsPerWeight(bits) => format!("{bits}bits"),
        }
    }
}

impl Recipe {
    /// Parses a recipe file. `name` is what errors and plans call it.
    pub fn from_toml(text: &str, name: &str) -> Result<Self> {
        /// The same file again, for where its tables begin.
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Places {
            default: Option<toml::Spanned<serde::de::IgnoredAny>>,
            #[serde(alias = "rules")]
            rule: Vec<toml::Spanned<serde::de::IgnoredAny>>,
            extends: Option<toml::Spanned<String>>,
        }
        let place = |span: Option<std::ops::Range<usize>>| {
            let before = &text.as_bytes()[..span.map_or(0, |span| span.start.min(text.len()))];
            format!(
                "{name}:{}",
                1 + before.iter().filter(|&&byte| byte == b'\n').count()
            )
        };
        let located =
            |cause: toml::de::Error| error!(Recipe, "{}", cause.message()).at(place(cause.span()));
        let mut recipe: Self = toml::from_str(text).map_err(located)?;
        let places: Places = toml::from_str(text).map_err(located)?;
        recipe.default.origin = place(places.default.map(|table| table.span()));
        for (rule, table) in recipe.rules.iter_mut().zip(places.rule) {
            rule.origin = place(Some(table.span()));
        }
        recipe.flattened(&place(places.extends.map(|key| key.span())), MAX_RULES)
    }

    /// Takes a recipe from an object with the structure of the file, as the npm package gives it.
    pub fn from_json(object: serde_json::Value) -> Result<Self> {
        Self::from_object(object, MAX_RULES)
    }

    /// The same, for a recipe that an artifact or a journal holds.
    pub(crate) fn from_stored(object: serde_json::Value) -> Result<Self> {
        Self::from_object(object, MAX_STORED_RULES)
    }

    fn from_object(object: serde_json::Value, max_rules: usize) -> Result<Self> {
        let mut recipe: Self =
            serde_json::from_value(object).map_err(|cause| error!(Recipe, "recipe: {cause}"))?;
        recipe.default.origin = "default".into();
        for (index, rule) in recipe.rules.iter_mut().enumerate() {
            rule.origin = format!("rule {}", index + 1);
        }
        recipe.flattened("recipe", max_rules)
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a recipe is plain data")
    }

    /// A recipe that gives everything the settings of `default`.
    pub fn new(default: Rule) -> Self {
        Self {
            default: Rule {
                origin: "default".into(),
                ..default
            },
            ..Self::default()
        }
    }

    pub fn with_rule(mut self, mut rule: Rule) -> Self {
        if rule.origin.is_empty() {
            rule.origin = format!("rule {}", self.rules.len() + 1);
        }
        self.rules.push(rule);
        self
    }

    pub fn with_budget(self, budget: Budget) -> Self {
        Self {
            budget: Some(budget),
            budget_is_preset: false,
            ..self
        }
    }

    /// Gives every layer this cache, whatever the rules said.
    pub fn with_kv(mut self, format: KvFormat) -> Self {
        self.default.kv = Some(format);
        self.rules.iter_mut().for_each(|rule| rule.kv = None);
        self.rules.retain(Rule::sets_something);
        self
    }

    /// Applies the options that users give beside a recipe.
    pub fn overridden(self, budget: Option<Budget>, kv: Option<KvFormat>) -> Self {
        let recipe = budget.into_iter().fold(self, Self::with_budget);
        match kv {
            Some(kv) => recipe.with_kv(kv),
            None => recipe,
        }
    }

    /// Folds in the preset that this recipe extends. `place` is where it says so.
    fn flattened(mut self, place: &str, max_rules: usize) -> Result<Self> {
        ensure!(
            self.rules.len() <= max_rules,
            Recipe,
            "{place}: a recipe may have at most {max_rules} rules"
        );
        let Some(preset) = self.extends.take() else {
            return Ok(self);
        };
        let base = Self::preset(&preset).map_err(|error| error.at(place))?;
        let (own, inherited) = (self.rotation, base.rotation);
        Ok(Self {
            extends: None,
            // A default that names a format is a choice, which the preset's measurement would overrule.
            budget: self
                .budget
                .or(base.budget.filter(|_| !self.default.sets_format())),
            budget_is_preset: self.budget.is_none()
                && base.budget.is_some()
                && !self.default.sets_format(),
            rotation: Rotation {
                residual: own.residual.or(inherited.residual),
                feed_forward: own.feed_forward.or(inherited.feed_forward),
                keys: own.keys.or(inherited.keys),
                fold_gains: own.fold_gains.or(inherited.fold_gains),
            },
            default: self.default.over(&base.default),
            rules: [base.rules, self.rules].concat(),
        })
    }
}

/// The few names closest to `wanted`, for an error message.
fn nearest<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> String {
    let wanted: String = wanted
        .chars()
        .filter(|c| c.is_alphanumeric() || "_.-".contains(*c))
        .take(200)
        .collect();
    // A pattern usually names the end of a path, so each name is as near as its nearest suffix.
    let likeness = |name: &str| {
        let suffixes = name
            .match_indices('.')
            .map(|(dot, _)| &name[dot + 1..])
            .chain([name]);
        suffixes
            .map(|suffix| strsim::normalized_levenshtein(&wanted, suffix))
            .fold(0.0, f64::max)
    };
    let mut scored: Vec<_> = names.map(|name| (likeness(name), name)).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored
        .iter()
        .take(3)
        .map(|(_, name)| *name)
        .collect::<Vec<_>>()
        .join(", ")
}
