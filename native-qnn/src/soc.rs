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
const TOO_OLD: [(&str, &str, u32); 6] = [
    ("SM8250", "865", 66),
    ("SM8350", "888", 68),
    ("SC8280X", "8cx Gen 3", 68),
    ("QCS6490", "QCM6490", 68),
    ("SM8450", "8 Gen 1", 69),
    ("SM8475", "8+ Gen 1", 69),
];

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
        let known = SOCS.iter().flat_map(|soc| {
            soc.aliases
                .iter()
                .chain([&soc.part])
                .map(|&name| (name, soc.part))
        });
        let names = known
            .chain(TOO_OLD.map(|(part, ..)| (part, part)))
            .chain([("QCM6490", "QCS6490")]);
        let found = names
            .filter_map(|(name, part)| Some((upper.find(&name.to_uppercase())?, part)))
            .min();
        let remedy = "Name a chip of the same kind with --soc, or use --device cpu.";
        let unknown = || match names_qualcomm(description) {
            true => error!(
                Unsupported,
                "this machine's chip ({description}) is not one that hexquant knows. {remedy}"
            ),
            false => error!(
                Unsupported,
                "this machine has no Snapdragon that hexquant knows. {remedy}"
            ),
        };
        found.ok_or_else(unknown)?.1.parse()
    }
}

fn names_qualcomm(description: &str) -> bool {
    let upper = description.to_uppercase();
    let is_part = |word: &str| {
        let number = ["SM", "SC", "SA", "QCS", "QCM"]
            .iter()
            .find_map(|series| word.strip_prefix(series));
        number.is_some_and(|number| number.starts_with(|digit: char| digit.is_ascii_digit()))
    };
    ["QCOM,", "QTI", "QUALCOMM", "SNAPDRAGON"]
        .iter()
        .any(|name| upper.contains(name))
        || upper.split(' ').any(is_part)
}

/// All that the operating system says of the chip, on one line.
fn description() -> String {
    let files = ["/sys/devices/soc0/machine", "/proc/device-tree/compatible"];
    let from_files = files
        .into_iter()
        .filter_map(|path| std::fs::read_to_string(path).ok());
    let all = Vec::from_iter(system_property().into_iter().chain(from_files))
        .join(" ")
        .replace('\0', " ");
    Vec::from_iter(all.split_whitespace()).join(" ")
}

#[cfg(target_os = "android")]
fn system_property() -> Option<String> {
    let properties = android_system_properties::AndroidSystemProperties::new();
    Some(
        ["ro.soc.manufacturer", "ro.soc.model"]
            .map(|name| properties.get(name).unwrap_or_default())
            .join(" "),
    )
}

#[cfg(windows)]
fn system_property() -> Option<String> {
    let query = [
        "query",
        r"HKLM\HARDWARE\DESCRIPTION\System\CentralProcessor\0",
        "/v",
        "ProcessorNameString",
    ];
    let said = std::process::Command::new("reg")
        .args(query)
        .output()
        .ok()?
        .stdout;
    Some(
        String::from_utf8_lossy(&said)
            .split_once("REG_SZ")?
            .1
            .into(),
    )
}

#[cfg(not(any(target_os = "android", windows)))]
fn system_property() -> Option<String> {
    None
}

impl FromStr for Soc {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let simplify = |name: &str| {
            name.to_lowercase()
                .replace("snapdragon", "")
                .replace([' ', '-', '_'], "")
        };
        let is = |candidate: &str| simplify(candidate) == simplify(name);
        let known = Vec::from_iter(SOCS.iter().map(|soc| soc.part)).join(", ");
        if let Some((part, _, version)) = TOO_OLD
            .iter()
            .find(|(part, marketing, _)| is(part) || is(marketing))
        {
            return Err(error!(
                Unsupported,
                "{part} has HTP v{version}, and models run correctly only on v73 and later ({known}). Use --device cpu."
            ));
        }
        // The X series has many part numbers for each chip, so their aliases are only how those start.
        let is_alias = |alias: &&str| simplify(name).starts_with(&simplify(alias));
        let found = SOCS.iter().find(|soc| {
            is(soc.part)
                || soc.marketing_name.is_some_and(is)
                || is(&soc.model.to_string())
                || soc.aliases.iter().any(is_alias)
        });
        found.copied().ok_or_else(|| {
            error!(
                Unsupported,
                "{name:?} is not a SoC that hexquant knows. Choose from {known}."
            )
        })
    }
}
