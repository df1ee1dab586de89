//! The platforms that QNN runs on, and where its libraries lie.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use hexquant_core::{Error, Result, ensure, error};

use crate::cache::Cache;
use crate::files::names_in;
use crate::{Soc, skel_path};

pub(crate) const RUNTIME_VERSION: &str = "1.32.0";
pub(crate) const PROVIDER_VERSION: &str = "2.9.0";
/// The QNN release inside the provider's wheels.
pub(crate) const QNN_VERSION: &str = "2.53.0";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Platform {
    LinuxX64,
    LinuxArm64,
    WindowsX64,
    WindowsArm64,
    Android,
}

const PLATFORMS: [(Platform, &str, &str); 5] = [
    (Platform::LinuxX64, "linux-x64", "x86_64-unknown-linux-gnu"),
    (
        Platform::LinuxArm64,
        "linux-arm64",
        "aarch64-unknown-linux-gnu",
    ),
    (
        Platform::WindowsX64,
        "windows-x64",
        "x86_64-pc-windows-msvc",
    ),
    (
        Platform::WindowsArm64,
        "windows-arm64",
        "aarch64-pc-windows-msvc",
    ),
    (Platform::Android, "android", "aarch64-linux-android"),
];

impl FromStr for Platform {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = PLATFORMS
            .into_iter()
            .find(|(_, own, _)| own.eq_ignore_ascii_case(name));
        let known = PLATFORMS.map(|(_, name, _)| name).join(", ");
        Ok(found
            .ok_or_else(|| {
                error!(
                    Unsupported,
                    "there is no QNN runtime for {name:?}, only for {known}"
                )
            })?
            .0)
    }
}

impl Platform {
    pub fn host() -> Result<Self> {
        let architecture = std::env::consts::ARCH
            .replace("x86_64", "x64")
            .replace("aarch64", "arm64");
        format!("{}-{architecture}", std::env::consts::OS)
            .replace("android-arm64", "android")
            .parse()
    }

    pub fn name(self) -> &'static str {
        PLATFORMS[self as usize].1
    }

    /// What Rust calls it.
    pub fn triple(self) -> &'static str {
        PLATFORMS[self as usize].2
    }

    /// Whether it has a real NPU.
    pub fn is_device(self) -> bool {
        !matches!(self, Self::LinuxX64 | Self::WindowsX64)
    }

    pub fn is_windows(self) -> bool {
        matches!(self, Self::WindowsX64 | Self::WindowsArm64)
    }

    pub fn library(self, name: &str) -> String {
        if self.is_windows() {
            format!("{name}.dll")
        } else {
            format!("lib{name}.so")
        }
    }
}

/// ONNX Runtime, its QNN provider and Qualcomm's libraries: side by side, or as their wheels have them.
#[derive(Clone, Debug, PartialEq)]
pub struct Libraries {
    pub platform: Platform,
    pub folder: PathBuf,
}

impl Libraries {
    /// In `folder`, or else in `HEXQUANT_LIBRARIES`, or else where [`crate::install`] puts them.
    pub fn locate(platform: Platform, folder: Option<&Path>) -> Result<Self> {
        let own = std::env::var_os("HEXQUANT_LIBRARIES")
            .filter(|_| Platform::host().is_ok_and(|host| host == platform));
        match folder.map(PathBuf::from).or(own.map(PathBuf::from)) {
            Some(folder) => Ok(Self {
                platform,
                folder: std::path::absolute(&folder).unwrap_or(folder),
            }),
            None => Self::installed(platform),
        }
    }

    pub(crate) fn installed(platform: Platform) -> Result<Self> {
        let name = format!(
            "qnn-{PROVIDER_VERSION}-ort-{RUNTIME_VERSION}-{}",
            platform.name()
        );
        Ok(Self {
            platform,
            folder: Cache::locate(None)?.folder.join(name),
        })
    }

    fn inner(&self, nested: &str) -> PathBuf {
        Some(self.folder.join(nested))
            .filter(|folder| folder.is_dir())
            .unwrap_or(self.folder.clone())
    }

    /// The folder of the provider and of Qualcomm's libraries.
    pub fn qnn_folder(&self) -> PathBuf {
        self.inner("onnxruntime_qnn")
    }

    pub fn qnn(&self, name: &str) -> PathBuf {
        self.qnn_folder().join(self.platform.library(name))
    }

    pub fn runtime(&self) -> PathBuf {
        let (folder, plain) = (
            self.inner("onnxruntime/capi"),
            self.platform.library("onnxruntime"),
        );
        folder.join(
            names_in(&folder)
                .into_iter()
                .find(|name| name.starts_with(&plain))
                .unwrap_or(plain),
        )
    }

    /// What every session loads.
    pub fn essentials(&self) -> [PathBuf; 4] {
        [
            self.runtime(),
            self.qnn("onnxruntime_providers_qnn"),
            self.qnn("QnnHtp"),
            self.qnn("QnnSystem"),
        ]
    }

    /// The stub that runs on the CPU, and the skel that it loads onto the NPU.
    /// An app keeps the skel apart, in a folder that it puts on the loader's path.
    pub fn stub_and_skel(&self, soc: Soc) -> [PathBuf; 2] {
        let name = format!("QnnHtpV{}", soc.architecture);
        let skel_in = |folder: PathBuf| folder.join(format!("lib{name}Skel.so"));
        let (_, path) = skel_path::in_force().unwrap_or_default();
        let mut places = [self.qnn_folder()]
            .into_iter()
            .chain(skel_path::folders(&path))
            .map(skel_in);
        let skel = places
            .find(|skel| skel.is_file())
            .unwrap_or(skel_in(self.qnn_folder()));
        [self.qnn(&format!("{name}Stub")), skel]
    }

    pub fn require(&self) -> Result<()> {
        let (missing, target) = (
            self.essentials().into_iter().find(|path| !path.is_file()),
            self.platform.name(),
        );
        let missing = missing
            .map(|path| path.display().to_string())
            .unwrap_or_default();
        ensure!(
            missing.is_empty(),
            Device,
            "the QNN runtime is not installed: {missing} is missing. Run `hexquant setup --target {target}`."
        );
        Ok(())
    }

    /// The release of `libQnnHtp`, which loads binaries of that release and of older ones.
    pub fn version(&self) -> Result<String> {
        self.require()?;
        let backend = self.qnn("QnnHtp");
        version_of(&backend).ok_or_else(|| {
            error!(
                Device,
                "{} is damaged. Run `hexquant setup` again.",
                backend.display()
            )
        })
    }
}

/// The release that one of Qualcomm's libraries says it is from.
pub(crate) fn version_of(library: &Path) -> Option<String> {
    const MARK: &[u8] = b"AISW_VERSION: ";
    let bytes = std::fs::read(library).ok()?;
    let rest = &bytes[memchr::memmem::find(&bytes, MARK)? + MARK.len()..];
    Some(
        rest.iter()
            .take(20)
            .take_while(|byte| byte.is_ascii_digit() || **byte == b'.')
            .map(|&byte| char::from(byte))
            .collect(),
    )
}

/// Whether a release such as "2.53.0" came after another.
pub fn is_newer(release: &str, than: &str) -> bool {
    let numbers =
        |release: &str| Vec::from_iter(release.split('.').map(|number| number.parse::<u32>().ok()));
    numbers(release) > numbers(than)
}
