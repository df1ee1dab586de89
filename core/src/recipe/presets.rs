//! The presets, which are recipe files like any other.

use super::Recipe;
use crate::{Result, error};

macro_rules! presets {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../presets/", $name, ".toml")))),*]
    };
}

const PRESETS: &[(&str, &str)] = presets![
    "auto",
    "16a4w-block",
    "16a4w",
    "16a8w",
    "16a16w",
    "8a8w",
    "8a4w",
    "mimi-w4-conv8",
    "executorch-llama3.2-1b",
    "executorch-llama3.2-3b",
    "executorch-qwen2.5-0.5b",
    "executorch-qwen2.5-1.5b",
    "executorch-qwen3-0.6b",
    "executorch-qwen3-1.7b",
    "executorch-smollm2-135m",
];

pub fn preset_names() -> impl Iterator<Item = &'static str> {
    PRESETS.iter().map(|(name, _)| *name)
}

impl Recipe {
    pub fn preset(name: &str) -> Result<Self> {
        let (name, text) = PRESETS
            .iter()
            .find(|(preset, _)| preset.eq_ignore_ascii_case(name))
            .ok_or_else(|| {
                error!(
                    Recipe,
                    "there is no preset {name:?}. Choose from {}.",
                    Vec::from_iter(preset_names()).join(", ")
                )
            })?;
        let mut recipe = Self::from_toml(text, name)?;
        recipe
            .rules
            .iter_mut()
            .chain([&mut recipe.default])
            .for_each(|rule| rule.from_preset = true);
        recipe.budget_is_preset = recipe.budget.is_some();
        Ok(recipe)
    }
}
