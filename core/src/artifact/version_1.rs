//! Reads a manifest of format version 1, which left the graph's shape to the reader.
//!
//! Every value here is what that version's code had. None may ever follow a later default.

use serde_json::{Value, json};

use crate::report::{Figures, Report};

/// Every position of every window was scored.
pub(super) fn migrate_report(report: &mut Report) {
    if let Figures::Text { quality, .. } = &mut report.figures {
        quality.tokens = quality.windows.saturating_mul(quality.window_len);
    }
}

/// Adds to a manifest what later versions store.
pub(super) fn migrate(manifest: &mut Value) {
    let recipe = &manifest["recipe"];
    let rotation = |key: &str| recipe["rotation"][key].as_bool();
    let rules = recipe["rule"].as_array().into_iter().flatten();
    let has_int8_cache = rules
        .chain([&recipe["default"]])
        .any(|rule| rule["kv"] == "int8");
    manifest["transforms"] = json!({
        "rotate_residual": rotation("residual").unwrap_or(true),
        "separate_gains": !rotation("fold_gains").unwrap_or(false),
        "rotate_feed_forward": rotation("feed_forward").unwrap_or(true),
        "rotate_keys": rotation("keys").unwrap_or(has_int8_cache),
        "share_table": true,
        "hadamards": {
            "max_residual": 256,
            "min_residual": 16,
            "max_inner": 64,
            "min_convolution_work": 384,
            "odd_factors": [1, 3, 7, 9, 15],
        },
    });
    // Its templates saw a missing token as empty text.
    for token in ["bos_token", "eos_token"] {
        if let Some(missing @ Value::Null) = manifest
            .get_mut("chat")
            .and_then(|chat| chat.get_mut(token))
        {
            *missing = "".into();
        }
    }
}
