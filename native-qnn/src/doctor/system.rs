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
/// Each library, the symbol version that it must have if any, and its Debian package.
const LINUX_LIBRARIES: [(&str, Option<&str>, &str); 3] = [
    ("libc.so.6", Some("GLIBC_2.34"), "libc6"),
    ("libstdc++.so.6", Some("GLIBCXX_3.4.29"), "libstdc++6"),
    ("libatomic.so.1", None, "libatomic1"),
];
const VISUAL_CPP: [&str; 3] = ["vcruntime140.dll", "msvcp140.dll", "msvcp140_1.dll"];

pub(super) fn check_linux(root: &Path, surroundings: &Surroundings) -> [Finding; 4] {
    let own = surroundings
        .library_path
        .iter()
        .flat_map(|path| path.split(':'))
        .map(PathBuf::from);
    let folders = Vec::from_iter(own.chain(LIBRARY_FOLDERS.map(|folder| root.join(folder))));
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
        .into_iter()
        .find_map(|(name, version, package)| {
            let Some(path) = find(folders, name) else {
                return Some(format!(
                    "{name} is missing. Install it; Debian and Ubuntu call the package {package}."
                ));
            };
            let version = version?;
            let has_version = fs::read(&path)
                .is_ok_and(|bytes| memchr::memmem::find(&bytes, version.as_bytes()).is_some());
            (!has_version).then(|| {
                format!(
                    "{} lacks {version}. Use a system as new as Ubuntu 22.04.",
                    path.display()
                )
            })
        })
}

fn driver_problem(folders: &[PathBuf]) -> Option<String> {
    if find(folders, RPC_LIBRARY).is_some() {
        return None;
    }
    let versioned = folders.iter().find_map(|folder| {
        Some(
            folder.join(
                names_in(folder)
                    .into_iter()
                    .find(|name| name.starts_with(&format!("{RPC_LIBRARY}.")))?,
            ),
        )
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
    let nodes = Vec::from_iter(
        names_in(devices)
            .into_iter()
            .filter(is_npu)
            .map(|name| devices.join(name)),
    );
    match nodes.first() {
        None => Some("there is no /dev/fastrpc-cdsp. Load the kernel's fastrpc module and the NPU's firmware.".into()),
        Some(_) if nodes.iter().any(|node| File::open(node).is_ok()) => None,
        Some(node) => Some(format!("this user can't open {}. Join the group that owns it.", node.display())),
    }
}

fn dsp_problem(root: &Path, surroundings: &Surroundings) -> Option<String> {
    let named = surroundings
        .skel_path
        .iter()
        .flat_map(|(_, path)| skel_path::folders(path));
    let near = named
        .chain([surroundings.libraries.qnn_folder()])
        .flat_map(|folder| names_in(&folder));
    let installed = DSP_FOLDERS
        .into_iter()
        .flat_map(|folder| files_under(&root.join(folder)));
    let names = Vec::from_iter(
        near.chain(installed.map(|file| file.file_name().to_string_lossy().into_owned())),
    );
    let missing = ["libc++.so.1", "libc++abi.so.1"]
        .into_iter()
        .find(|needed| !names.iter().any(|name| name == needed))?;
    Some(format!(
        "the skel needs Hexagon's own {missing}. Install the board's DSP binaries, such as hexagon-dsp-binaries, or put \
         their folder on ADSP_LIBRARY_PATH."
    ))
}

pub(super) fn check_windows(root: &Path, surroundings: &Surroundings) -> Finding {
    let beside_runtime = surroundings.libraries.runtime().with_file_name("");
    let folders = [root.join("Windows/System32"), beside_runtime];
    let problem = VISUAL_CPP.into_iter().find(|name| find(&folders, name).is_none()).map(|name| {
        format!("ONNX Runtime needs {name}. Install Microsoft's Visual C++ Redistributable for this processor (ARM64).")
    });
    Finding::new("The Visual C++ runtime is installed", problem)
}
