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

const PLATFORMS: [Platform; 5] = [
    Platform::LinuxX64,
    Platform::LinuxArm64,
    Platform::WindowsX64,
    Platform::WindowsArm64,
    Platform::Android,
];

impl FromStr for Platform {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        for platform in PLATFORMS {
            if platform.name().eq_ignore_ascii_case(name) {
                return Ok(platform);
            }
        }
        let known = PLATFORMS.map(Self::name).join(", ");
        Err(error!(
            Unsupported,
            "there is no QNN runtime for {name:?}, only for {known}"
        ))
    }
}

impl Platform {
    /// The platform that this program is running on.
    pub fn host() -> Result<Self> {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "x64",
            "aarch64" => "arm64",
            other => other,
        };
        match (std::env::consts::OS, architecture) {
            ("android", "arm64") => Ok(Self::Android),
            (system, _) => format!("{system}-{architecture}").parse(),
        }
    }

    pub(crate) fn is_host(self) -> bool {
        Self::host().is_ok_and(|host| host == self)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::LinuxX64 => "linux-x64",
            Self::LinuxArm64 => "linux-arm64",
            Self::WindowsX64 => "windows-x64",
            Self::WindowsArm64 => "windows-arm64",
            Self::Android => "android",
        }
    }

    /// The target triple by which Rust knows the platform.
    pub fn triple(self) -> &'static str {
        match self {
            Self::LinuxX64 => "x86_64-unknown-linux-gnu",
            Self::LinuxArm64 => "aarch64-unknown-linux-gnu",
            Self::WindowsX64 => "x86_64-pc-windows-msvc",
            Self::WindowsArm64 => "aarch64-pc-windows-msvc",
            Self::Android => "aarch64-linux-android",
        }
    }

    /// Whether it has a real NPU.
    pub fn is_device(self) -> bool {
        !matches!(self, Self::LinuxX64 | Self::WindowsX64)
    }

    pub fn is_windows(self) -> bool {
        matches!(self, Self::WindowsX64 | Self::WindowsArm64)
    }

    /// The file name of a shared library.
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
    /// The libraries are in `folder`, or else in `HEXQUANT_LIBRARIES`, or else where [`crate::install`] puts them.
    pub fn locate(platform: Platform, folder: Option<&Path>) -> Result<Self> {
        let mut folder = folder.map(PathBuf::from);
        // The variable names this machine's own libraries, which are of no use to another platform.
        if folder.is_none() && platform.is_host() {
            folder = std::env::var_os("HEXQUANT_LIBRARIES").map(PathBuf::from);
        }
        let Some(folder) = folder else {
            return Self::installed(platform);
        };
        Ok(Self {
            platform,
            folder: std::path::absolute(&folder).unwrap_or(folder),
        })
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

    /// The subfolder in which a wheel keeps its libraries or, where they lie side by side, the folder itself.
    fn inner(&self, nested: &str) -> PathBuf {
        let nested = self.folder.join(nested);
        if nested.is_dir() {
            nested
        } else {
            self.folder.clone()
        }
    }

    /// The folder of the provider and of Qualcomm's libraries.
    pub fn qnn_folder(&self) -> PathBuf {
        self.inner("onnxruntime_qnn")
    }

    pub fn qnn(&self, name: &str) -> PathBuf {
        self.qnn_folder().join(self.platform.library(name))
    }

    /// ONNX Runtime's library, whose name may end in its version.
    pub fn runtime(&self) -> PathBuf {
        let folder = self.inner("onnxruntime/capi");
        let plain = self.platform.library("onnxruntime");
        let found = names_in(&folder)
            .into_iter()
            .find(|name| name.starts_with(&plain));
        folder.join(found.unwrap_or(plain))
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
        let stub = self.qnn(&format!("QnnHtpV{}Stub", soc.architecture));
        [stub, self.skel(soc)]
    }

    /// Where the skel is or, if it is missing, where it should be.
    pub(crate) fn skel(&self, soc: Soc) -> PathBuf {
        let name = format!("libQnnHtpV{}Skel.so", soc.architecture);
        let beside_stub = self.qnn_folder().join(&name);
        if beside_stub.is_file() {
            return beside_stub;
        }
        let (_, path) = skel_path::in_force().unwrap_or_default();
        let mut on_path = skel_path::folders(&path).map(|folder| folder.join(&name));
        on_path.find(|skel| skel.is_file()).unwrap_or(beside_stub)
    }

    /// Fails unless all of the [`Libraries::essentials`] are there.
    pub fn require(&self) -> Result<()> {
        let target = self.platform.name();
        for path in self.essentials() {
            ensure!(
                path.is_file(),
                Device,
                "the QNN runtime is not installed: {} is missing. Run `hexquant setup --target {target}`.",
                path.display()
            );
        }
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
    const MAX_LEN: usize = 20;
    let bytes = std::fs::read(library).ok()?;
    let start = memchr::memmem::find(&bytes, MARK)? + MARK.len();
    let characters = bytes[start..]
        .iter()
        .take(MAX_LEN)
        .map(|&byte| char::from(byte));
    let version = characters.take_while(|&c| c.is_ascii_digit() || c == '.');
    Some(version.collect())
}

/// Whether a release such as "2.53.0" came after another.
pub fn is_newer(release: &str, than: &str) -> bool {
    let numbers =
        |release: &str| Vec::from_iter(release.split('.').map(|number| number.parse::<u32>().ok()));
    numbers(release) > numbers(than)
}
