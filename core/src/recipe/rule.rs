//! One rule of a recipe: what it selects, and what it sets.

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::graph::OpKind;
use crate::quant::{BlockSize, KvFormat, Precision, WeightBits, WeightFormat};
use crate::{Result, ensure, error};

/// A pattern may compile to this many bytes, so that a recipe can't exhaust memory.
const MAX_PATTERN_BYTES: usize = 1 << 18;

/// A type names the bits of the activations, and then those of the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub enum QuantType {
    #[serde(rename = "16a16w")]
    A16W16,
    #[serde(rename = "16a8w")]
    A16W8,
    #[serde(rename = "16a4w")]
    A16W4,
    #[serde(rename = "8a8w")]
    A8W8,
    #[serde(rename = "8a4w")]
    A8W4,
    #[serde(rename = "fp16")]
    Fp16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(ts_rs::TS))]
pub enum Granularity {
    Tensor,
    Channel,
    Block,
}

/// How an activation's range is drawn from the calibration text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[cfg_attr(test, derive(ts_rs::TS))]
pub enum Observer {
    #[default]
    MinMax,
    /// The moving averages of each window's minimum and maximum.
    MovingAverage,
    /// The range with the least squared error.
    Mse,
}

/// An unanchored regular expression.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[cfg_attr(test, derive(ts_rs::TS), ts(type = "string"))]
pub struct Pattern(regex_lite::Regex);

/// A rule changes only the settings that it names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
pub struct Rule {
    #[serde(
        deserialize_with = "one_or_many",
        skip_serializing_if = "Vec::is_empty"
    )]
    #[cfg_attr(test, ts(optional = nullable, type = "OpKind | OpKind[]"))]
    pub op: Vec<OpKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<Pattern>,
    #[serde(
        rename = "type",
        deserialize_with = "any_case",
        skip_serializing_if = "Option::is_none"
    )]
    pub quant_type: Option<QuantType>,
    #[serde(deserialize_with = "any_case", skip_serializing_if = "Option::is_none")]
    pub granularity: Option<Granularity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, ts(optional, type = "16 | 32 | 64"))]
    pub block: Option<u32>,
    #[serde(deserialize_with = "any_case", skip_serializing_if = "Option::is_none")]
    pub observer: Option<Observer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symmetric: Option<bool>,
    #[serde(deserialize_with = "any_case", skip_serializing_if = "Option::is_none")]
    pub kv: Option<KvFormat>,
    #[serde(skip_serializing_if = "is_zero")]
    #[cfg_attr(test, ts(as = "Option<_>"))]
    pub priority: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// Where the rule was written, such as `mine.toml:12`.
    #[serde(skip)]
    pub origin: String,
    /// A preset serves many models, so its rules may match nothing.
    #[serde(skip)]
    pub from_preset: bool,
}

fn is_zero(priority: &i32) -> bool {
    *priority == 0
}

/// Parses the name of a variant, in upper or lower case.
fn parse_name<T: DeserializeOwned, E: de::Error>(name: Value) -> std::result::Result<T, E> {
    let lowercase = match name {
        Value::String(text) => Value::String(text.to_lowercase()),
        other => other,
    };
    serde_json::from_value(lowercase).map_err(E::custom)
}

fn any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> std::result::Result<T, D::Error> {
    parse_name(Value::deserialize(deserializer)?)
}

fn one_or_many<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> std::result::Result<Vec<OpKind>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Array(names) => names.into_iter().map(parse_name).collect(),
        Value::Null => Ok(Vec::new()),
        name => Ok(vec![parse_name(name)?]),
    }
}

impl TryFrom<String> for Pattern {
    type Error = crate::Error;

    fn try_from(text: String) -> Result<Self> {
        let regex = regex_lite::RegexBuilder::new(&text)
            .size_limit(MAX_PATTERN_BYTES)
            .build()
            .map_err(|cause| error!(Recipe, "{text:?} is not a regular expression: {cause}"))?;
        Ok(Self(regex))
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        let Pattern(regex) = pattern;
        regex.as_str().into()
    }
}

impl QuantType {
    pub(super) fn with_16_bit_activations(self) -> Self {
        match self {
            Self::A8W8 => Self::A16W8,
            Self::A8W4 => Self::A16W4,
            Self::Fp16 => Self::A16W16,
            wide => wide,
        }
    }

    pub fn precision(self) -> Precision {
        match self {
            Self::A16W16 | Self::A16W8 | Self::A16W4 => Precision::Uint16,
            Self::A8W8 | Self::A8W4 => Precision::Uint8,
            Self::Fp16 => Precision::Fp16,
        }
    }
}

impl Rule {
    pub fn op(mut self, kind: OpKind) -> Self {
        self.op.push(kind);
        self
    }

    pub fn path(self, pattern: &str) -> Result<Self> {
        Ok(Self {
            path: Some(pattern.to_owned().try_into()?),
            ..self
        })
    }

    pub fn quant_type(self, quant_type: QuantType) -> Self {
        Self {
            quant_type: Some(quant_type),
            ..self
        }
    }

    pub fn granularity(self, granularity: Granularity) -> Self {
        Self {
            granularity: Some(granularity),
            ..self
        }
    }

    pub fn block(self, size: BlockSize) -> Self {
        Self {
            granularity: Some(Granularity::Block),
            block: Some(size as u32),
            ..self
        }
    }

    pub fn observer(self, observer: Observer) -> Self {
        Self {
            observer: Some(observer),
            ..self
        }
    }

    pub fn symmetric(self, symmetric: bool) -> Self {
        Self {
            symmetric: Some(symmetric),
            ..self
        }
    }

    pub fn kv(self, format: KvFormat) -> Self {
        Self {
            kv: Some(format),
            ..self
        }
    }

    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    pub fn note(self, note: &str) -> Self {
        Self {
            note: Some(note.into()),
            ..self
        }
    }

    pub(super) fn selects(&self, kind: OpKind, path: &str) -> bool {
        if !self.op.is_empty() && !self.op.contains(&kind) {
            return false;
        }
        match &self.path {
            Some(Pattern(regex)) => regex.is_match(path),
            None => true,
        }
    }

    pub(super) fn sets_format(&self) -> bool {
        self.quant_type.is_some() || self.granularity.is_some() || self.block.is_some()
    }

    pub(super) fn sets_something(&self) -> bool {
        self.sets_format()
            || self.observer.is_some()
            || self.symmetric.is_some()
            || self.kv.is_some()
    }

    /// Returns this rule's settings, with `base`'s for those that it does not name.
    pub(super) fn over(&self, base: &Self) -> Self {
        let granularity = self.granularity_over(base);
        let inherited_block = match granularity {
            Some(Granularity::Block) => base.block,
            _ => None,
        };
        // The result is credited to the rule that chose its format.
        let author = if self.sets_format() { self } else { base };
        Self {
            op: self.op.clone(),
            path: self.path.clone(),
            quant_type: self.quant_type.or(base.quant_type),
            granularity,
            block: self.block.or(inherited_block),
            observer: self.observer.or(base.observer),
            symmetric: self.symmetric.or(base.symmetric),
            kv: self.kv.or(base.kv),
            priority: self.priority,
            note: self.note.clone(),
            origin: author.origin.clone(),
            from_preset: author.from_preset,
        }
    }

    fn granularity_over(&self, base: &Self) -> Option<Granularity> {
        if self.granularity.is_some() {
            self.granularity
        } else if self.block.is_some() {
            Some(Granularity::Block)
        } else if self.quant_type.is_some() {
            // A type starts afresh from per-channel, or `16a8w` over 4-bit blocks would ask for 8-bit blocks.
            None
        } else {
            base.granularity
        }
    }

    /// Returns the format that these settings give a weight with `inputs` columns.
    pub(super) fn weight_format(
        &self,
        quant_type: QuantType,
        inputs: usize,
    ) -> Result<WeightFormat> {
        let bits = match quant_type {
            QuantType::Fp16 => {
                ensure!(
                    self.granularity.is_none(),
                    Recipe,
                    "fp16 has no scales. Remove the granularity."
                );
                return Ok(WeightFormat::Half);
            }
            QuantType::A16W16 => WeightBits::Sixteen,
            QuantType::A16W8 | QuantType::A8W8 => WeightBits::Eight,
            QuantType::A16W4 | QuantType::A8W4 => WeightBits::Four,
        };
        let granularity = self.granularity.unwrap_or(Granularity::Channel);
        let size = match (granularity, self.block) {
            (Granularity::Tensor, None) => return Ok(WeightFormat::PerTensor(bits)),
            (Granularity::Channel, None) => return Ok(WeightFormat::PerChannel(bits)),
            (Granularity::Block, Some(16)) => BlockSize::B16,
            (Granularity::Block, Some(32) | None) => BlockSize::B32,
            (Granularity::Block, Some(64)) => BlockSize::B64,
            (Granularity::Block, Some(other)) => {
                return Err(error!(Recipe, "a block is 16, 32 or 64, not {other}"));
            }
            _ => {
                return Err(error!(
                    Recipe,
                    "`block` goes only with granularity = \"block\""
                ));
            }
        };
        ensure!(
            quant_type == QuantType::A16W4,
            Recipe,
            "the HTP runs blocks only as 16a4w. Use that type, or granularity = \"channel\"."
        );
        ensure!(
            inputs.is_multiple_of(size as usize),
            Recipe,
            "a block of {} does not divide its width of {inputs}. Use a block that does, or granularity = \"channel\".",
            size as usize
        );
        Ok(WeightFormat::Lpbq(size))
    }
}
