//! Checks each known cause of "Failed to load skel, error 4000" and of error 14001, and says how to fix it.

mod app;
mod system;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use hexquant_core::{Result, error};
use serde::Serialize;

use self::app::LEGACY_PACKAGING;
use crate::libraries::version_of;
use crate::skel_path::{self, SKEL_PATH};
use crate::{Libraries, Platform, SOCS, Soc};

const RPC_LIBRARY: &str = "libcdsprpc.so";
/// Android lets a program in this folder load the vendor's libraries.
const SHELL_FOLDER: &str = "/data/local/tmp";

/// Whether QNN was in the process already when the runner came to set the skel's path.
pub(crate) static LOADED_EARLY: OnceLock<bool> = OnceLock::new();

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    /// What is wrong and how to fix it, if anything is.
    pub problem: Option<String>,
}

/// What the checks look at. [`Surroundings::here`] reads it from this process.
pub struct Surroundings {
    pub libraries: Libraries,
    /// The chip, or why it is not known.
    pub soc: Result<Soc>,
    /// `DSP_LIBRARY_PATH` or else `ADSP_LIBRARY_PATH`, and its value.
    pub skel_path: Option<(&'static str, String)>,
    /// `LD_LIBRARY_PATH`
    pub library_path: Option<String>,
    /// Whether another part of the program loaded QNN before the runner could set the skel's path.
    pub loaded_early: bool,
    /// This program, if it is on the device that is being checked.
    pub program: Option<PathBuf>,
    /// The root of the device's file system, if it can be seen from here.
    pub root: Option<PathBuf>,
    /// An Android app's module folder, to check its manifest and its packaging.
    pub app: Option<PathBuf>,
}

impl Finding {
    fn new(check: &'static str, problem: Option<String>) -> Self {
        Self { check, problem }
    }

    pub fn into_result(self) -> Result<()> {
        self.problem
            .map_or(Ok(()), |problem| Err(error!(Device, "{problem}")))
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.problem {
            None => write!(formatter, "ok    {}", self.check),
            Some(problem) => write!(formatter, "FAIL  {}: {problem}", self.check),
        }
    }
}

pub(crate) fn qnn_is_loaded() -> bool {
    std::fs::read_to_string("/proc/self/maps")
        .is_ok_and(|maps| maps.contains("libQnnHtp") || maps.contains(RPC_LIBRARY))
}

impl Surroundings {
    pub fn here(libraries: Libraries, soc: Option<Soc>) -> Self {
        let fallback = || {
            if libraries.platform.is_device() {
                Soc::detect()
            } else {
                Ok(Soc::EMULATOR_DEFAULT)
            }
        };
        let is_here = Platform::host().is_ok_and(|host| host == libraries.platform);
        let root = std::env::var("SystemDrive").unwrap_or_default() + "/";
        Self {
            soc: soc.map_or_else(fallback, Ok),
            skel_path: skel_path::in_force(),
            library_path: std::env::var("LD_LIBRARY_PATH").ok(),
            loaded_early: LOADED_EARLY
                .get()
                .copied()
                .unwrap_or_else(|| skel_path::in_force().is_none() && qnn_is_loaded()),
            program: std::env::current_exe().ok().filter(|_| is_here),
            root: is_here.then(|| root.into()),
            app: None,
            libraries,
        }
    }

    pub fn diagnose(&self) -> Vec<Finding> {
        let platform = self.libraries.platform;
        let mut findings = vec![Finding::new(
            "The chip is supported",
            self.soc.as_ref().err().map(ToString::to_string),
        )];
        findings.extend(check_libraries(
            &self.libraries,
            &Vec::from_iter(self.soc.clone()),
        ));
        if platform.is_device() {
            findings.push(Finding::new(
                "ADSP_LIBRARY_PATH leads to the skel",
                self.skel_path_problem(),
            ));
            findings.push(Finding::new(
                "ADSP_LIBRARY_PATH is set before QNN loads",
                self.timing_problem(),
            ));
        }
        if platform == Platform::Android {
            findings.push(Finding::new(
                "The NPU's driver can be loaded",
                self.driver_problem(),
            ));
        }
        match &self.root {
            Some(root) if platform == Platform::LinuxArm64 => {
                findings.extend(system::check_linux(root, self))
            }
            Some(root) if platform.is_windows() => findings.push(system::check_windows(root, self)),
            _ => {}
        }
        findings.extend(self.app.iter().flat_map(|module| app::check(module)));
        findings
    }

    fn skel_path_problem(&self) -> Option<String> {
        // Where it is not set, the runner sets it.
        let (name, path) = self.skel_path.as_ref()?;
        let skel = self
            .soc
            .as_ref()
            .ok()
            .map(|&soc| self.libraries.stub_and_skel(soc)[1].clone());
        let own = skel
            .as_ref()
            .and_then(|skel| skel.parent())
            .map_or(self.libraries.qnn_folder(), PathBuf::from);
        if skel_path::folders(path).any(|folder| folder == own) {
            return None;
        }
        Some(
            match path.contains(":/") && !self.libraries.platform.is_windows() {
                true => format!(
                    "{name} separates its folders with ':', but the NPU's loader needs ';'. Write it as \"{}\".",
                    path.replace(':', ";")
                ),
                false => format!(
                    "{name} lacks the skel's folder. Unset it, or put \"{};\" at its start.",
                    own.display()
                ),
            },
        )
    }

    fn timing_problem(&self) -> Option<String> {
        self.loaded_early.then(|| {
            format!("QNN was loaded before {SKEL_PATH} was set, and reads it only once. Open hexquant first, or set it before the other library loads.")
        })
    }

    fn driver_problem(&self) -> Option<String> {
        let program = self.program.as_ref()?;
        let is_app = program.to_string_lossy().contains("app_process");
        let has_vendor = self
            .library_path
            .as_ref()
            .is_some_and(|path| path.contains("/vendor/lib64"));
        (!is_app && !has_vendor && !program.starts_with(Path::new(SHELL_FOLDER))).then(|| {
            format!("Android lets a program find {RPC_LIBRARY} only from under {SHELL_FOLDER}. Move the bundle there.")
        })
    }
}

/// Whether the libraries are whole, and of one release, for these chips.
pub fn check_libraries(libraries: &Libraries, socs: &[Soc]) -> Vec<Finding> {
    let (version, target) = (libraries.version(), libraries.platform.name());
    let problem = match libraries.folder.to_string_lossy().contains(".apk!") {
        true => Some(format!(
            "the libraries are still inside the APK, where the runner can't read them. {LEGACY_PACKAGING}"
        )),
        false => version.as_ref().err().map(ToString::to_string),
    };
    let mut findings = vec![Finding::new("The QNN runtime is installed", problem)];
    let (Ok(version), true) = (version, libraries.platform.is_device()) else {
        return findings;
    };
    let remedy = format!("Run `hexquant setup --target {target}`, and bundle again for this chip.");
    for soc in socs {
        let problem = libraries.stub_and_skel(*soc).into_iter().find_map(|path| {
            let (name, Soc { part, architecture, .. }) = (path.display(), soc);
            match version_of(&path) {
                _ if !path.is_file() => {
                    let others = SOCS.iter().filter(|&&other| libraries.stub_and_skel(other).iter().all(|path| path.is_file()));
                    let others = Vec::from_iter(others.map(|other| other.part)).join(", ");
                    Some(format!("{name} is missing, and {part} (HTP v{architecture}) needs it; this folder serves [{others}]. {remedy}"))
                }
                None => Some(format!("{name} is damaged. {remedy}")),
                Some(own) => (own != version).then(|| format!("{name} is from QNN {own}, but the HTP library is from {version}. {remedy}")),
            }
        });
        findings.push(Finding::new(
            "The stub and the skel match the chip and the runtime",
            problem,
        ));
    }
    findings
}

/// Adds to one of QNN's errors what the checks find wrong or, if nothing, the causes that they can't see.
pub fn explain(message: &str, surroundings: &Surroundings) -> String {
    if message
        .split(|c: char| !c.is_ascii_alphanumeric())
        .any(|word| word == "1002")
    {
        return format!(
            "{message}\nError 1002 means that one part of the model needs more memory than the NPU gives it. Compile \
             with more --shards, or a shorter --context."
        );
    }
    let problems: String = surroundings
        .diagnose()
        .into_iter()
        .filter_map(|finding| Some(format!("\n- {}", finding.problem?)))
        .collect();
    let is_known = ["4000", "14001", "skel", "Skel", "create device"]
        .iter()
        .any(|sign| message.contains(sign));
    match (problems.is_empty(), is_known) {
        (false, _) => format!("{message}\nThe likely cause:{problems}"),
        (true, true) => format!(
            "{message}\nThe NPU did not load its skel, although the libraries are sound. In an app, the manifest must declare \
             {RPC_LIBRARY}: check it with `hexquant doctor --app`. On Linux, install Qualcomm's FastRPC package, and give \
             this user access to /dev/fastrpc-cdsp."
        ),
        (true, false) => message.into(),
    }
}
