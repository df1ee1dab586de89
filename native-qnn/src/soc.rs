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
    /// What else an operating system may call it.
    aliases: &'static [&'static str],
}

const fn soc(
    part: &'static str,
    marketing_name: Option<&'static str>,
    model: u32,
    architecture: u32,
    aliases: &'static [&'static str],
) -> Soc {
    Soc {
        part,
        marketing_name,
        model,
        architecture,
        aliases,
    }
}

pub const SOCS: [Soc; 17] = [
    soc("SM8550", Some("8 Gen 2"), 43, 73, &[]),
    soc("QCS9100", None, 77, 73, &["QCS9075", "SA8775P", "IQ-9075"]),
    soc(
        "SC8380XP",
        Some("X Elite"),
        60,
        73,
        &["X1E", "X1P", "X126100", "X Plus"],
    ),
    soc("SM8650", Some("8 Gen 3"), 57, 75, &[]),
    soc("SM8750", Some("8 Elite"), 69, 79, &[]),
    soc("SM8850", Some("8 Elite Gen 5"), 87, 81, &[]),
    soc("SM8845", Some("8 Gen 5"), 97, 81, &[]),
    soc("SC8480XP", Some("X2 Elite"), 88, 81, &["X2E"]),
    soc("QCS8275", Some("IQ-8275"), 82, 75, &["QCS8300"]),
    soc("SM8635", Some("8s Gen 3"), 68, 73, &[]),
    soc("SM8735", Some("8s Gen 4"), 85, 73, &[]),
    soc("SM7675", Some("7+ Gen 3"), 70, 73, &[]),
    soc("SM7750", Some("7 Gen 4"), 86, 73, &[]),
    soc("SM7635", Some("7s Gen 3"), 73, 73, &[]),
    soc("QCS8550", None, 66, 73, &[]),
    soc("SA8255", None, 52, 73, &[]),
    soc("SM8975", None, 103, 85, &[]),
];

/// QNN compiles our graphs for these without complaint, and on v69 they then compute noise.
const TOO_OLD: [OldSoc; 6] = [
    old_soc("SM8250", "865", 66),
    old_soc("SM8350", "888", 68),
    old_soc("SC8280X", "8cx Gen 3", 68),
    old_soc("QCS6490", "QCM6490", 68),
    old_soc("SM8450", "8 Gen 1", 69),
    old_soc("SM8475", "8+ Gen 1", 69),
];

/// A chip that is known only so that it can be refused by name.
struct OldSoc {
    part: &'static str,
    other_name: &'static str,
    architecture: u32,
}

const fn old_soc(part: &'static str, other_name: &'static str, architecture: u32) -> OldSoc {
    OldSoc {
        part,
        other_name,
        architecture,
    }
}

/// The chips' part numbers, with commas between them.
pub(crate) fn list_parts(socs: &[Soc]) -> String {
    let parts: Vec<_> = socs.iter().map(|soc| soc.part).collect();
    parts.join(", ")
}

impl Soc {
    /// What the emulator plays unless told otherwise.
    pub const EMULATOR_DEFAULT: Self = SOCS[3];

    /// This machine's chip, or why it has none that can be used.
    pub fn detect() -> Result<Self> {
        Self::named_in(&description())
    }

    /// Whether this machine's chip is Qualcomm's at all.
    pub(crate) fn is_qualcomms() -> bool {
        names_qualcomm(&description())
    }

    /// The chip that an operating system's description names. A device tree lists the most exact name first.
    pub fn named_in(description: &str) -> Result<Self> {
        let upper = description.to_uppercase();
        let mut mentions = Vec::new();
        for (name, part) in system_names() {
            if let Some(position) = upper.find(&name.to_uppercase()) {
                mentions.push((position, part));
            }
        }
        if let Some((_, part)) = mentions.into_iter().min() {
            return part.parse();
        }
        let remedy = "Name a chip of the same kind with --soc, or use --device cpu.";
        if names_qualcomm(description) {
            Err(error!(
                Unsupported,
                "this machine's chip ({description}) is not one that hexquant knows. {remedy}"
            ))
        } else {
            Err(error!(
                Unsupported,
                "this machine has no Snapdragon that hexquant knows. {remedy}"
            ))
        }
    }

    /// Whether a user who types `name` means this chip.
    fn is_called(&self, name: &str) -> bool {
        let name = simplified(name);
        let is = |candidate: &str| simplified(candidate) == name;
        // The X series has many part numbers for each chip, so their aliases are only how those start.
        let is_alias = self
            .aliases
            .iter()
            .any(|alias| name.starts_with(&simplified(alias)));
        is(self.part)
            || self.marketing_name.is_some_and(is)
            || is(&self.model.to_string())
            || is_alias
    }
}

/// Each name that an operating system may give a chip, and the chip's part number.
fn system_names() -> Vec<(&'static str, &'static str)> {
    let mut names = vec![("QCM6490", "QCS6490")];
    for soc in SOCS {
        names.push((soc.part, soc.part));
        for &alias in soc.aliases {
            names.push((alias, soc.part));
        }
    }
    for soc in TOO_OLD {
        names.push((soc.part, soc.part));
    }
    names
}

/// A name without what people spell in different ways.
fn simplified(name: &str) -> String {
    name.to_lowercase()
        .replace("snapdragon", "")
        .replace([' ', '-', '_'], "")
}

fn names_qualcomm(description: &str) -> bool {
    const BRANDS: [&str; 4] = ["QCOM,", "QTI", "QUALCOMM", "SNAPDRAGON"];
    let upper = description.to_uppercase();
    let has_brand = BRANDS.iter().any(|brand| upper.contains(brand));
    has_brand || upper.split(' ').any(is_part_number)
}

fn is_part_number(word: &str) -> bool {
    const SERIES: [&str; 5] = ["SM", "SC", "SA", "QCS", "QCM"];
    let number = SERIES.iter().find_map(|series| word.strip_prefix(series));
    number.is_some_and(|number| number.starts_with(|c: char| c.is_ascii_digit()))
}

/// All that the operating system says of the chip, on one line.
fn description() -> String {
    let mut statements = Vec::from_iter(system_property());
    for path in ["/sys/devices/soc0/machine", "/proc/device-tree/compatible"] {
        statements.extend(std::fs::read_to_string(path).ok());
    }
    let all = statements.join(" ").replace('\0', " ");
    Vec::from_iter(all.split_whitespace()).join(" ")
}

#[cfg(target_os = "android")]
fn system_property() -> Option<String> {
    let properties = android_system_properties::AndroidSystemProperties::new();
    let names = ["ro.soc.manufacturer", "ro.soc.model"];
    let values = names.map(|name| properties.get(name).unwrap_or_default());
    Some(values.join(" "))
}

#[cfg(windows)]
fn system_property() -> Option<String> {
    let query = [
        "query",
        r"HKLM\HARDWARE\DESCRIPTION\System\CentralProcessor\0",
        "/v",
        "ProcessorNameString",
    ];
    let output = std::process::Command::new("reg")
        .args(query)
        .output()
        .ok()?;
    let said = String::from_utf8_lossy(&output.stdout);
    let (_, value) = said.split_once("REG_SZ")?;
    Some(value.into())
}

#[cfg(not(any(target_os = "android", windows)))]
fn system_property() -> Option<String> {
    None
}

impl FromStr for Soc {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = list_parts(&SOCS);
        let is = |candidate: &str| simplified(candidate) == simplified(name);
        for old in TOO_OLD {
            if is(old.part) || is(old.other_name) {
                return Err(error!(
                    Unsupported,
                    "{} has HTP v{}, and models run correctly only on v73 and later ({known}). Use --device cpu.",
                    old.part,
                    old.architecture
                ));
            }
        }
        let found = SOCS.into_iter().find(|soc| soc.is_called(name));
        found.ok_or_else(|| {
            error!(
                Unsupported,
                "{name:?} is not a SoC that hexquant knows. Choose from {known}."
            )
        })
    }
}
