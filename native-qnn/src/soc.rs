//! The chips that can be compiled for.

use std::str::FromStr;

use hexquant_core::{Error, Result, error};

/// Only the table below makes these, so a chip's number and architecture always belong together.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Soc {
    pub part: &'static str,
    pub marketing_name: Option<&'static str>,
    /// QNN's `soc_model`.
    pub model: u32,
    /// The HTP's version.
    pub architecture: u32,
}

pub const SOCS: [Soc; 7] = [
    Soc { part: "SM8550", marketing_name: Some("8 Gen 2"), model: 43, architecture: 73 },
    Soc { part: "QCS9100", marketing_name: None, model: 77, architecture: 73 },
    Soc { part: "SC8380XP", marketing_name: Some("X Elite"), model: 60, architecture: 73 },
    Soc { part: "SM8650", marketing_name: Some("8 Gen 3"), model: 57, architecture: 75 },
    Soc { part: "SM8750", marketing_name: Some("8 Elite"), model: 69, architecture: 79 },
    Soc { part: "SM8850", marketing_name: None, model: 87, architecture: 81 },
    Soc { part: "SM8845", marketing_name: None, model: 97, architecture: 81 },
];

/// QNN compiles our graphs for these without complaint, and on v69 they then compute noise.
const TOO_OLD: [(&str, &str, u32); 3] = [("SM8350", "888", 68), ("SM8450", "8 Gen 1", 69), ("SM8475", "8+ Gen 1", 69)];

impl Soc {
    /// What the emulator plays unless told otherwise.
    pub const EMULATOR_DEFAULT: Self = SOCS[3];
}

impl FromStr for Soc {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let simplify = |name: &str| name.to_lowercase().replace("snapdragon", "").replace([' ', '-', '_'], "");
        let is = |candidate: &str| simplify(candidate) == simplify(name);
        let known = Vec::from_iter(SOCS.iter().map(|soc| soc.part)).join(", ");
        if let Some((part, _, version)) = TOO_OLD.iter().find(|(part, marketing, _)| is(part) || is(marketing)) {
            return Err(error!(
                Unsupported,
                "{part} has HTP v{version}, and models run correctly only on v73 and later ({known}). Use --device cpu."
            ));
        }
        let found =
            SOCS.iter().find(|soc| is(soc.part) || soc.marketing_name.is_some_and(is) || is(&soc.model.to_string()));
        found
            .copied()
            .ok_or_else(|| error!(Unsupported, "{name:?} is not a SoC that hexquant knows. Choose from {known}."))
    }
}
