//! Checks what QNN's libraries need of a Linux board or a Windows laptop.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::{Finding, RPC_LIBRARY, Surroundings};
use crate::files::{files_under, names_in};
use crate::skel_path;

const LIBRARY_FOLDERS: [&str; 8] = [
    "lib",
    "lib64",
    "lib/aarch64-linux-gnu",
    "usr/lib",
    "usr/lib64",
    "usr/lib/aarch64-linux-gnu",
    "usr/local/lib",
    "usr/local/lib/aarch64-linux-gnu",
];
/// Distributions put the NPU's own libraries somewhere under one of these.
const DSP_FOLDERS: [&str; 6] = [
    "usr/lib/dsp",
    "usr/lib/rfsa",
    "usr/share/qcom",
    "usr/share/hexagon-dsp",
    "vendor/dsp",
    "dsp",
];
const LINUX_LIBRARIES: [SystemLibrary; 3] = [
    SystemLibrary {
        name: "libc.so.6",
        symbol_version: Some("GLIBC_2.34"),
        debian_package: "libc6",
    },
    SystemLibrary {
        name: "libstdc++.so.6",
        symbol_version: Some("GLIBCXX_3.4.29"),
        debian_package: "libstdc++6",
    },
    SystemLibrary {
        name: "libatomic.so.1",
        symbol_version: None,
        debian_package: "libatomic1",
    },
];
/// A skel needs Hexagon's own builds of these.
const NPU_CPP: [&str; 2] = ["libc++.so.1", "libc++abi.so.1"];
const VISUAL_CPP: [&str; 3] = ["vcruntime140.dll", "msvcp140.dll", "msvcp140_1.dll"];

/// A library that QNN needs from the system.
struct SystemLibrary {
    name: &'static str,
    /// A copy that lacks this version of its symbols is too old.
    symbol_version: Option<&'static str>,
    debian_package: &'static str,
}

pub(super) fn check_linux(root: &Path, surroundings: &Surroundings) -> [Finding; 4] {
    let mut folders = Vec::new();
    if let Some(path) = &surroundings.library_path {
        folders.extend(path.split(':').map(PathBuf::from));
    }
    folders.extend(LIBRARY_FOLDERS.map(|folder| root.join(folder)));
    [
        Finding::new(
            "The system's libraries are new enough",
            library_problem(&folders),
        ),
        Finding::new("The NPU's driver can be loaded", driver_problem(&folders)),
        Finding::new(
            "The NPU's device can be opened",
            device_problem(&root.join("dev")),
        ),
        Finding::new(
            "The NPU has its C++ library",
            dsp_problem(root, surroundings),
        ),
    ]
}

fn find(folders: &[PathBuf], name: &str) -> Option<PathBuf> {
    folders
        .iter()
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

fn library_problem(folders: &[PathBuf]) -> Option<String> {
    LINUX_LIBRARIES
        .iter()
        .find_map(|library| library.problem(folders))
}

impl SystemLibrary {
    fn problem(&self, folders: &[PathBuf]) -> Option<String> {
        let Some(path) = find(folders, self.name) else {
            return Some(format!(
                "{} is missing. Install it; Debian and Ubuntu call the package {}.",
                self.name, self.debian_package
            ));
        };
        let version = self.symbol_version?;
        let bytes = fs::read(&path).unwrap_or_default();
        if memchr::memmem::find(&bytes, version.as_bytes()).is_some() {
            return None;
        }
        Some(format!(
            "{} lacks {version}. Use a system as new as Ubuntu 22.04.",
            path.display()
        ))
    }
}

fn driver_problem(folders: &[PathBuf]) -> Option<String> {
    if find(folders, RPC_LIBRARY).is_some() {
        return None;
    }
    let prefix = format!("{RPC_LIBRARY}.");
    let versioned = folders.iter().find_map(|folder| {
        let name = names_in(folder)
            .into_iter()
            .find(|name| name.starts_with(&prefix))?;
        Some(folder.join(name))
    });
    Some(match versioned {
        Some(path) => format!(
            "QNN asks for {RPC_LIBRARY}, with no version in its name. Install FastRPC's development package, or run \
             `ln -s {} {}`.",
            path.display(),
            path.with_file_name(RPC_LIBRARY).display()
        ),
        None => format!("{RPC_LIBRARY} is missing. Install Qualcomm's FastRPC package."),
    })
}

fn device_problem(devices: &Path) -> Option<String> {
    // Qualcomm's own kernels have one device for all of the DSPs.
    let is_npu =
        |name: &String| name.starts_with("fastrpc-cdsp") || name.starts_with("adsprpc-smd");
    let names = names_in(devices).into_iter().filter(is_npu);
    let nodes: Vec<PathBuf> = names.map(|name| devices.join(name)).collect();
    let Some(first) = nodes.first() else {
        let problem = "there is no /dev/fastrpc-cdsp. Load the kernel's fastrpc module and the NPU's firmware.";
        return Some(problem.into());
    };
    if nodes.iter().any(|node| File::open(node).is_ok()) {
        return None;
    }
    Some(format!(
        "this user can't open {}. Join the group that owns it.",
        first.display()
    ))
}

/// The names of the files that the NPU's loader can find.
fn visible_to_npu(root: &Path, surroundings: &Surroundings) -> Vec<String> {
    let mut names = names_in(&surroundings.libraries.qnn_folder());
    if let Some((_, path)) = &surroundings.skel_path {
        for folder in skel_path::folders(path) {
            names.extend(names_in(&folder));
        }
    }
    for folder in DSP_FOLDERS {
        for file in files_under(&root.join(folder)) {
            names.push(file.file_name().to_string_lossy().into_owned());
        }
    }
    names
}

fn dsp_problem(root: &Path, surroundings: &Surroundings) -> Option<String> {
    let names = visible_to_npu(root, surroundings);
    let is_missing = |needed: &&str| !names.iter().any(|name| name == needed);
    let missing = NPU_CPP.into_iter().find(is_missing)?;
    Some(format!(
        "the skel needs Hexagon's own {missing}. Install the board's DSP binaries, such as hexagon-dsp-binaries, or put \
         their folder on ADSP_LIBRARY_PATH."
    ))
}

pub(super) fn check_windows(root: &Path, surroundings: &Surroundings) -> Finding {
    let beside_runtime = surroundings.libraries.runtime().with_file_name("");
    let folders = [root.join("Windows/System32"), beside_runtime];
    let missing = VISUAL_CPP
        .into_iter()
        .find(|name| find(&folders, name).is_none());
    let problem = missing.map(|name| {
        format!("ONNX Runtime needs {name}. Install Microsoft's Visual C++ Redistributable for this processor (ARM64).")
    });
    Finding::new("The Visual C++ runtime is installed", problem)
}
