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
use crate::soc::list_parts;
use crate::{Libraries, Platform, SOCS, Soc};

const RPC_LIBRARY: &str = "libcdsprpc.so";
/// Android lets a program in this folder load the vendor's libraries.
const SHELL_FOLDER: &str = "/data/local/tmp";
/// QNN's error code when a graph needs more memory than the NPU gives it.
const OUT_OF_MEMORY: &str = "1002";
/// One of these is in QNN's message when the NPU has not loaded its skel.
const SKEL_FAILURES: [&str; 5] = ["4000", "14001", "skel", "Skel", "create device"];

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
    /// The value of `LD_LIBRARY_PATH`.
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
        match self.problem {
            Some(problem) => Err(error!(Device, "{problem}")),
            None => Ok(()),
        }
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

pub(crate) fn qnn_is_loaded_without_skel_path() -> bool {
    if skel_path::in_force().is_some() {
        return false;
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    maps.contains("libQnnHtp") || maps.contains(RPC_LIBRARY)
}

impl Surroundings {
    pub fn here(libraries: Libraries, soc: Option<Soc>) -> Self {
        let soc = match soc {
            Some(named) => Ok(named),
            None if libraries.platform.is_device() => Soc::detect(),
            None => Ok(Soc::EMULATOR_DEFAULT),
        };
        let loaded_early = match LOADED_EARLY.get() {
            Some(&known) => known,
            None => qnn_is_loaded_without_skel_path(),
        };
        let mut program = None;
        let mut root = None;
        if libraries.platform.is_host() {
            program = std::env::current_exe().ok();
            // Only Windows names a drive.
            let drive = std::env::var("SystemDrive").unwrap_or_default();
            root = Some(PathBuf::from(drive + "/"));
        }
        Self {
            soc,
            skel_path: skel_path::in_force(),
            library_path: std::env::var("LD_LIBRARY_PATH").ok(),
            loaded_early,
            program,
            root,
            app: None,
            libraries,
        }
    }

    pub fn diagnose(&self) -> Vec<Finding> {
        let platform = self.libraries.platform;
        let soc_problem = self.soc.as_ref().err().map(ToString::to_string);
        let mut findings = vec![Finding::new("The chip is supported", soc_problem)];
        let soc = self.soc.clone().ok();
        findings.extend(check_libraries(&self.libraries, soc.as_slice()));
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
        if let Some(root) = &self.root {
            if platform == Platform::LinuxArm64 {
                findings.extend(system::check_linux(root, self));
            } else if platform.is_windows() {
                findings.push(system::check_windows(root, self));
            }
        }
        if let Some(module) = &self.app {
            findings.extend(app::check(module));
        }
        findings
    }

    fn skel_folder(&self) -> PathBuf {
        if let Ok(soc) = self.soc
            && let Some(folder) = self.libraries.skel(soc).parent()
        {
            return folder.into();
        }
        self.libraries.qnn_folder()
    }

    fn skel_path_problem(&self) -> Option<String> {
        // Where the path is not set, the runner sets it.
        let (name, path) = self.skel_path.as_ref()?;
        let skel_folder = self.skel_folder();
        if skel_path::folders(path).any(|folder| folder == skel_folder) {
            return None;
        }
        let has_colons = path.contains(":/") && !self.libraries.platform.is_windows();
        if has_colons {
            return Some(format!(
                "{name} separates its folders with ':', but the NPU's loader needs ';'. Write it as \"{}\".",
                path.replace(':', ";")
            ));
        }
        Some(format!(
            "{name} lacks the skel's folder. Unset it, or put \"{};\" at its start.",
            skel_folder.display()
        ))
    }

    fn timing_problem(&self) -> Option<String> {
        if !self.loaded_early {
            return None;
        }
        Some(format!(
            "QNN was loaded before {SKEL_PATH} was set, and reads it only once. Open hexquant first, or set it before \
             the other library loads."
        ))
    }

    fn driver_problem(&self) -> Option<String> {
        let program = self.program.as_ref()?;
        let is_app = program.to_string_lossy().contains("app_process");
        let library_path = self.library_path.as_deref().unwrap_or_default();
        let has_vendor_folder = library_path.contains("/vendor/lib64");
        if is_app || has_vendor_folder || program.starts_with(SHELL_FOLDER) {
            return None;
        }
        Some(format!(
            "Android lets a program find {RPC_LIBRARY} only from under {SHELL_FOLDER}. Move the bundle there."
        ))
    }
}

/// Whether the libraries are whole, and of one release, for these chips.
pub fn check_libraries(libraries: &Libraries, socs: &[Soc]) -> Vec<Finding> {
    let version = libraries.version();
    let is_inside_apk = libraries.folder.to_string_lossy().contains(".apk!");
    let problem = if is_inside_apk {
        Some(format!(
            "the libraries are still inside the APK, where the runner can't read them. {LEGACY_PACKAGING}"
        ))
    } else {
        version.as_ref().err().map(ToString::to_string)
    };
    let mut findings = vec![Finding::new("The QNN runtime is installed", problem)];
    if let Ok(version) = version
        && libraries.platform.is_device()
    {
        for &soc in socs {
            let paths = libraries.stub_and_skel(soc);
            let problem = paths
                .iter()
                .find_map(|path| chip_library_problem(libraries, &version, soc, path));
            findings.push(Finding::new(
                "The stub and the skel match the chip and the runtime",
                problem,
            ));
        }
    }
    findings
}

/// What is wrong with a chip's stub or skel, which should be from QNN's release `version`.
fn chip_library_problem(
    libraries: &Libraries,
    version: &str,
    soc: Soc,
    path: &Path,
) -> Option<String> {
    let name = path.display();
    let target = libraries.platform.name();
    let remedy = format!("Run `hexquant setup --target {target}`, and bundle again for this chip.");
    if !path.is_file() {
        let is_served = |other: &Soc| {
            libraries
                .stub_and_skel(*other)
                .iter()
                .all(|path| path.is_file())
        };
        let served: Vec<Soc> = SOCS.into_iter().filter(is_served).collect();
        return Some(format!(
            "{name} is missing, and {} (HTP v{}) needs it; this folder serves [{}]. {remedy}",
            soc.part,
            soc.architecture,
            list_parts(&served)
        ));
    }
    match version_of(path) {
        None => Some(format!("{name} is damaged. {remedy}")),
        Some(own) if own == version => None,
        Some(own) => Some(format!(
            "{name} is from QNN {own}, but the HTP library is from {version}. {remedy}"
        )),
    }
}

/// Adds to one of QNN's errors what the checks find wrong or, if nothing, the causes that they can't see.
pub fn explain(message: &str, surroundings: &Surroundings) -> String {
    let mut words = message.split(|c: char| !c.is_ascii_alphanumeric());
    if words.any(|word| word == OUT_OF_MEMORY) {
        return format!(
            "{message}\nError 1002 means that one part of the model needs more memory than the NPU gives it. Compile \
             with more --shards, or a shorter --context."
        );
    }
    let findings = surroundings.diagnose().into_iter();
    let problems: Vec<String> = findings.filter_map(|finding| finding.problem).collect();
    if !problems.is_empty() {
        return format!("{message}\nThe likely cause:\n- {}", problems.join("\n- "));
    }
    if SKEL_FAILURES.iter().any(|sign| message.contains(sign)) {
        return format!(
            "{message}\nThe NPU did not load its skel, although the libraries are sound. In an app, the manifest must declare \
             {RPC_LIBRARY}: check it with `hexquant doctor --app`. On Linux, install Qualcomm's FastRPC package, and give \
             this user access to /dev/fastrpc-cdsp."
        );
    }
    message.into()
}
