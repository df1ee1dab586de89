//! Installs pinned ONNX Runtime and QNN libraries into the user's cache.
//!
//! Qualcomm's licence does not let us redistribute them. Its wheels are only zip files of shared
//! libraries, so Python is needed to download them and never to run them.

use std::fs::{self, File};
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use hexquant_core::{Error, Result, ensure, error};
use sha2::{Digest, Sha256};

const RUNTIME_VERSION: &str = "1.32.0";
const PROVIDER_VERSION: &str = "2.9.0";
/// The libraries are the same in the wheels for every Python, so one is pinned.
const PYTHON: &str = "312";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Platform {
    pub name: &'static str,
    /// The platform tag and SHA-256 of the `onnxruntime` wheel, and of the `onnxruntime-qnn` wheel.
    wheels: [(&'static str, &'static str); 2],
}

const PLATFORMS: [Platform; 4] = [
    Platform {
        name: "linux-x64",
        wheels: [
            ("manylinux_2_28_x86_64", "99e1074c4b2197accd5073052a465361be17b89c093b8ffb6e6bd8f986c52df8"),
            ("manylinux_2_35_x86_64", "213b8d8657f7a8e0cc00440a50925fe47eeff6044ea915f59d9302b265541134"),
        ],
    },
    Platform {
        name: "linux-arm64",
        wheels: [
            ("manylinux_2_28_aarch64", "e36c187006e7a7c8b8d6d57f1a209dd63f52430dca6c282b177718ad6b841054"),
            ("manylinux_2_34_aarch64", "cbdbae0f7379dc47c9960c073ca358c5aa528e068e291462db4ca2e769336875"),
        ],
    },
    Platform {
        name: "windows-x64",
        wheels: [
            ("win_amd64", "efe7456952c243a05a53d5b8732953625144642c2f3989094277f6217f0c0c40"),
            ("win_amd64", "d405b074e4607073ac1096e98e248a54e6994ed7100a11e080dd6aaf161d1a76"),
        ],
    },
    Platform {
        name: "windows-arm64",
        wheels: [
            ("win_arm64", "64d394c69d561af3efd4d4f49dcac8f11d0ce135a20701c16d53b74056cd4cf8"),
            ("win_arm64", "3ee077a1a873cd5b2752b9f08845883c9fcc2ac6b1f44d593dd4d8e68470281c"),
        ],
    },
];

/// The libraries that a session needs.
pub(crate) struct Libraries {
    pub runtime: PathBuf,
    pub provider: PathBuf,
    pub backend: PathBuf,
}

impl FromStr for Platform {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        PLATFORMS.into_iter().find(|platform| platform.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            error!(
                Unsupported,
                "there is no QNN runtime for {name:?}, only for {}",
                PLATFORMS.map(|platform| platform.name).join(", ")
            )
        })
    }
}

impl Platform {
    pub fn host() -> Result<Self> {
        let architecture = std::env::consts::ARCH.replace("x86_64", "x64").replace("aarch64", "arm64");
        format!("{}-{architecture}", std::env::consts::OS).parse()
    }

    fn folder(self) -> Result<PathBuf> {
        let cache =
            std::env::var_os("HEXQUANT_CACHE").map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("hexquant")));
        let cache = cache.and_then(|cache| std::path::absolute(cache).ok());
        let cache = cache.ok_or_else(|| error!(Io, "this account has no cache folder. Set HEXQUANT_CACHE to one."))?;
        Ok(cache.join(format!("qnn-{PROVIDER_VERSION}-ort-{RUNTIME_VERSION}-{}", self.name)))
    }

    /// `None` unless all are installed.
    pub(crate) fn libraries(self) -> Result<Option<Libraries>> {
        let (folder, windows) = (self.folder()?, self.name.starts_with("windows"));
        let library = |name: &str| if windows { format!("{name}.dll") } else { format!("lib{name}.so") };
        let version = if windows { String::new() } else { format!(".{RUNTIME_VERSION}") };
        let libraries = Libraries {
            runtime: folder.join("onnxruntime/capi").join(library("onnxruntime") + &version),
            provider: folder.join("onnxruntime_qnn").join(library("onnxruntime_providers_qnn")),
            backend: folder.join("onnxruntime_qnn").join(library("QnnHtp")),
        };
        Ok([&libraries.runtime, &libraries.provider, &libraries.backend]
            .iter()
            .all(|path| path.is_file())
            .then_some(libraries))
    }
}

/// Installs the libraries whole or not at all, from PyPI or a folder of wheels, and returns where they are.
pub fn install(platform: Platform, wheels: Option<&Path>) -> Result<PathBuf> {
    let folder = platform.folder()?;
    if platform.libraries()?.is_some() {
        return Ok(folder);
    }
    let cache = folder.parent().expect("it is inside the cache");
    let unwritable =
        |cause: io::Error| error!(Io, "{}: {cause}. Set HEXQUANT_CACHE to another folder.", cache.display());
    fs::create_dir_all(cache).map_err(unwritable)?;
    let staging = tempfile::tempdir_in(cache).map_err(unwritable)?;
    let unpacked = staging.path().join("unpacked");
    let packages = [("onnxruntime", RUNTIME_VERSION), ("onnxruntime_qnn", PROVIDER_VERSION)];
    for ((package, version), (tag, hash)) in packages.into_iter().zip(platform.wheels) {
        if wheels.is_none() {
            download(&format!("{package}=={version}"), tag, staging.path())?;
        }
        let wheel =
            wheels.unwrap_or(staging.path()).join(format!("{package}-{version}-cp{PYTHON}-cp{PYTHON}-{tag}.whl"));
        let bytes =
            fs::read(&wheel).map_err(|cause| error!(Io, "{}: {cause}. Put that wheel there.", wheel.display()))?;
        let pinned = hex::encode(Sha256::digest(&bytes)) == hash;
        ensure!(pinned, Input, "{}: its SHA-256 is not the pinned {hash}. Download it again.", wheel.display());
        unpack(bytes, &unpacked).map_err(unwritable)?;
    }
    // Another process may have finished first; anything else there is a broken install.
    if platform.libraries()?.is_none() {
        _ = fs::remove_dir_all(&folder);
        fs::rename(&unpacked, &folder).map_err(unwritable)?;
    }
    Ok(folder)
}

/// Goes through pip, which honours the user's index, proxy and certificates.
fn download(requirement: &str, tag: &str, folder: &Path) -> Result<()> {
    let remedy = "Install Python with pip, or give the wheels with `hexquant setup --from DIR`.";
    let output = Command::new(if cfg!(windows) { "python" } else { "python3" })
        // Python would otherwise run a `pip.py` from whatever folder the user happens to be in.
        .current_dir(folder)
        .args(["-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", "."])
        .args(["--python-version", PYTHON, "--platform", tag, requirement])
        .output()
        .map_err(|cause| error!(Io, "Python could not be started ({cause}). {remedy}"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), Io, "pip could not download {requirement}: {}\n{remedy}", log.trim());
    Ok(())
}

/// Takes the libraries and licences, and leaves the Python.
fn unpack(wheel: Vec<u8>, folder: &Path) -> io::Result<()> {
    let mut archive = zip::ZipArchive::new(Cursor::new(wheel))?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let Some(path) = entry.enclosed_name().filter(|_| entry.is_file()) else { continue };
        if !path.to_string_lossy().contains("pybind") && path.extension().is_none_or(|extension| extension != "py") {
            let path = folder.join(path);
            fs::create_dir_all(path.parent().expect("it is inside the folder"))?;
            io::copy(&mut entry, &mut File::create(path)?)?;
        }
    }
    Ok(())
}
