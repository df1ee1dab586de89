//! Recipes say which part of a model gets which format. docs/recipes.md teaches the format.

mod checks;
mod choice;
mod conversions;
mod encodings;
mod plan;
mod presets;
mod rough_head;
mod rule;
mod speed;
mod summary;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use choice::Choice;
pub use plan::Plan;
pub use presets::preset_names;
pub use rule::{Granularity, Observer, Pattern, QuantType, Rule};
pub use summary::{LinearTotals, Summary, TensorSummary};

use crate::order::sort_by;
use crate::quant::KvFormat;
use crate::{Result, ensure, error};

const MAX_RULES: usize = 4096;
/// A stored recipe also holds the rules of the preset that it extends, and those that a budget chose.
const MAX_STORED_RULES: usize = 2 * MAX_RULES;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
pub struct Recipe {
    /// A preset to start from. Parsing folds it in.
    #[serde(skip_serializing)]
    extends: Option<String>,
    /// Lets measurement choose the formats of the linear layers within this size and, if it is in bytes, those of
    /// the embedding and the head.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<Budget>,
    /// Keeps what the budget chooses within this estimated time for a step of a reply, in milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_step_ms: Option<f64>,
    /// Whether the budget came from a preset rather than from the user.
    #[serde(skip)]
    budget_is_preset: bool,
    #[cfg_attr(test, ts(as = "Option<_>"))]
    pub rotation: Rotation,
    #[cfg_attr(test, ts(optional = nullable, type = "Settings"))]
    pub default: Rule,
    #[serde(rename = "rule", alias = "rules")]
    #[cfg_attr(test, ts(rename = "rule", as = "Option<_>"))]
    pub rules: Vec<Rule>,
}

/// Which of [`crate::models::Transforms`] to apply.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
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

impl Rotation {
    /// Returns these choices, with `base`'s for those that are left open.
    fn over(self, base: Self) -> Self {
        Self {
            residual: self.residual.or(base.residual),
            feed_forward: self.feed_forward.or(base.feed_forward),
            keys: self.keys.or(base.keys),
            fold_gains: self.fold_gains.or(base.fold_gains),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[cfg_attr(test, derive(ts_rs::TS), ts(type = "string"))]
pub enum Budget {
    /// The size of the whole file.
    Bytes(u64),
    /// The mean over the linear layers, scales included.
    BitsPerWeight(f64),
}

impl Budget {
    /// Reads a positive number and its unit, in lower case.
    fn from_lowercase(text: &str) -> Option<Self> {
        let unit_start = text.find(|c: char| c.is_ascii_alphabetic());
        let (number, unit) = text.split_at(unit_start.unwrap_or(text.len()));
        let number: f64 = number.trim().parse().ok()?;
        if number <= 0.0 {
            return None;
        }
        let unit_bytes = match unit {
            "bits" => return Some(Self::BitsPerWeight(number)),
            "" | "b" => 1.0,
            "kb" => 1e3,
            "mb" => 1e6,
            "gb" => 1e9,
            _ => return None,
        };
        Some(Self::Bytes((number * unit_bytes).round() as u64))
    }
}

impl std::str::FromStr for Budget {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        Self::from_lowercase(&lower).ok_or_else(|| {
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
        /// The file is parsed a second time as this, to learn where its tables begin.
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Places {
            default: Option<toml::Spanned<serde::de::IgnoredAny>>,
            #[serde(alias = "rules")]
            rule: Vec<toml::Spanned<serde::de::IgnoredAny>>,
            extends: Option<toml::Spanned<String>>,
        }

        let place = |span| format!("{name}:{}", line_number(text, span));
        let located =
            |cause: toml::de::Error| error!(Recipe, "{}", cause.message()).at(place(cause.span()));
        let mut recipe: Self = toml::from_str(text).map_err(located)?;
        let places: Places = toml::from_str(text).map_err(located)?;
        recipe.default.origin = place(places.default.map(|table| table.span()));
        for (rule, table) in recipe.rules.iter_mut().zip(places.rule) {
            rule.origin = place(Some(table.span()));
        }
        let extends_place = place(places.extends.map(|key| key.span()));
        recipe.flattened(&extends_place, MAX_RULES)
    }

    /// Takes a recipe from an object with the structure of the file, as the npm package gives it.
    pub fn from_json(object: serde_json::Value) -> Result<Self> {
        Self::from_object(object, MAX_RULES)
    }

    /// Does the same for a recipe that an artifact or a journal holds.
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

    /// Makes a recipe that gives everything the settings of `default`.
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
        for rule in &mut self.rules {
            rule.kv = None;
        }
        self.rules.retain(Rule::sets_something);
        self
    }

    /// Applies the options that users give beside a recipe.
    pub fn overridden(mut self, budget: Option<Budget>, kv: Option<KvFormat>) -> Self {
        if let Some(budget) = budget {
            self = self.with_budget(budget);
        }
        if let Some(kv) = kv {
            self = self.with_kv(kv);
        }
        self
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
        // A default that names a format is a choice, which the preset's measurement would overrule.
        let inherited_budget = if self.default.sets_format() {
            None
        } else {
            base.budget
        };
        Ok(Self {
            extends: None,
            budget: self.budget.or(inherited_budget),
            max_step_ms: self.max_step_ms.or(base.max_step_ms),
            budget_is_preset: self.budget.is_none() && inherited_budget.is_some(),
            rotation: self.rotation.over(base.rotation),
            default: self.default.over(&base.default),
            rules: [base.rules, self.rules].concat(),
        })
    }
}

/// Returns the line of `text`, counted from one, on which `span` starts. With no span, that is the first line.
fn line_number(text: &str, span: Option<Range<usize>>) -> usize {
    let start = span.map_or(0, |span| span.start.min(text.len()));
    let before = &text.as_bytes()[..start];
    1 + before.iter().filter(|&&byte| byte == b'\n').count()
}

/// Lists the few names closest to `wanted`, for an error message.
fn nearest<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> String {
    const SUGGESTIONS: usize = 3;
    /// Only this many characters are compared, so that a huge pattern can't make the search slow.
    const MAX_WANTED_CHARS: usize = 200;

    let wanted: String = wanted
        .chars()
        .filter(|c| c.is_alphanumeric() || "_.-".contains(*c))
        .take(MAX_WANTED_CHARS)
        .collect();
    let mut scored: Vec<_> = names.map(|name| (likeness(&wanted, name), name)).collect();
    sort_by(&mut scored, |(a, _), (b, _)| b.total_cmp(a));
    scored.truncate(SUGGESTIONS);
    let best: Vec<_> = scored.iter().map(|(_, name)| *name).collect();
    best.join(", ")
}

/// A pattern usually names the end of a path, so a name is as like it as the name's likest suffix.
fn likeness(wanted: &str, name: &str) -> f64 {
    let mut best = strsim::normalized_levenshtein(wanted, name);
    for (dot, _) in name.match_indices('.') {
        let suffix = &name[dot + 1..];
        best = best.max(strsim::normalized_levenshtein(wanted, suffix));
    }
    best
}
