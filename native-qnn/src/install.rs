//! Installs pinned ONNX Runtime and QNN libraries into the user's cache.
//!
//! Qualcomm's licence does not let us redistribute them. Its wheels are only zip files of shared
//! libraries, so Python is needed to download them and never to run them.

use std::fs::{self, File};
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};
use std::process::Command;

use hexquant_core::{Result, ensure, error};
use sha2::{Digest, Sha256};

use crate::files::{self, names_in};
use crate::libraries::{PROVIDER_VERSION, QNN_VERSION, RUNTIME_VERSION};
use crate::output::Scratch;
use crate::{Libraries, Platform, SOCS, Soc, doctor, is_newer};

/// The libraries are the same in the wheels for every Python, so one is pinned.
const PYTHON: &str = "312";
/// Up to this release, Android's QNN plugin finds no NPU inside an app.
const LAST_BLIND_PLUGIN: &str = "2.4.0";

/// One pinned file on PyPI.
struct Wheel {
    package: &'static str,
    version: &'static str,
    platform_tag: &'static str,
    sha256: &'static str,
}

impl Wheel {
    fn runtime(platform_tag: &'static str, sha256: &'static str) -> Self {
        Self {
            package: "onnxruntime",
            version: RUNTIME_VERSION,
            platform_tag,
            sha256,
        }
    }

    fn provider(platform_tag: &'static str, sha256: &'static str) -> Self {
        Self {
            package: "onnxruntime_qnn",
            version: PROVIDER_VERSION,
            platform_tag,
            sha256,
        }
    }

    fn file_name(&self) -> String {
        let Self {
            package,
            version,
            platform_tag,
            ..
        } = self;
        format!("{package}-{version}-cp{PYTHON}-cp{PYTHON}-{platform_tag}.whl")
    }
}

/// The wheels of ONNX Runtime and of its QNN provider. Android has none.
fn wheels(platform: Platform) -> Option<[Wheel; 2]> {
    Some(match platform {
        Platform::LinuxX64 => [
            Wheel::runtime(
                "manylinux_2_28_x86_64",
                "99e1074c4b2197accd5073052a465361be17b89c093b8ffb6e6bd8f986c52df8",
            ),
            Wheel::provider(
                "manylinux_2_35_x86_64",
                "213b8d8657f7a8e0cc00440a50925fe47eeff6044ea915f59d9302b265541134",
            ),
        ],
        Platform::LinuxArm64 => [
            Wheel::runtime(
                "manylinux_2_28_aarch64",
                "e36c187006e7a7c8b8d6d57f1a209dd63f52430dca6c282b177718ad6b841054",
            ),
            Wheel::provider(
                "manylinux_2_34_aarch64",
                "cbdbae0f7379dc47c9960c073ca358c5aa528e068e291462db4ca2e769336875",
            ),
        ],
        Platform::WindowsX64 => [
            Wheel::runtime(
                "win_amd64",
                "efe7456952c243a05a53d5b8732953625144642c2f3989094277f6217f0c0c40",
            ),
            Wheel::provider(
                "win_amd64",
                "d405b074e4607073ac1096e98e248a54e6994ed7100a11e080dd6aaf161d1a76",
            ),
        ],
        Platform::WindowsArm64 => [
            Wheel::runtime(
                "win_arm64",
                "64d394c69d561af3efd4d4f49dcac8f11d0ce135a20701c16d53b74056cd4cf8",
            ),
            Wheel::provider(
                "win_arm64",
                "3ee077a1a873cd5b2752b9f08845883c9fcc2ac6b1f44d593dd4d8e68470281c",
            ),
        ],
        Platform::Android => return None,
    })
}

/// Installs the libraries whole or not at all, and returns where they are.
///
/// They come from PyPI, or `from` a folder of the same wheels, of Android's `.aar` files, or of Qualcomm's SDK.
pub fn install(platform: Platform, from: Option<&Path>) -> Result<PathBuf> {
    let installed = Libraries::installed(platform)?;
    if from.is_none() && check_install(&installed).is_ok() {
        return Ok(installed.folder);
    }
    let cache = installed.folder.parent().expect("it is inside the cache");
    let unwritable = |cause: io::Error| {
        error!(
            Io,
            "{}: {cause}. Set HEXQUANT_CACHE to another folder.",
            cache.display()
        )
    };
    fs::create_dir_all(cache).map_err(unwritable)?;
    let staging = Scratch::inside(cache)?;
    let unpacked = Libraries {
        platform,
        folder: staging.path().join("unpacked"),
    };
    let sdk = from.filter(|folder| folder.join("lib/hexagon-v73").is_dir());
    if let Some(wheels) = wheels(platform) {
        // An SDK has no ONNX Runtime, so the wheels are downloaded all the same.
        let wheel_folder = if sdk.is_some() { None } else { from };
        for wheel in wheels {
            if wheel_folder.is_none() {
                download(&wheel, staging.path())?;
            }
            let source = wheel_folder.unwrap_or(staging.path());
            unpack_wheel(&wheel, source, &unpacked.folder)?;
        }
    } else {
        unpack_android(from, &unpacked.folder)?;
    }
    if let Some(sdk) = sdk {
        take_from_sdk(sdk, &unpacked)?;
    }
    check_install(&unpacked)?;
    // Another process may have finished first; anything else there is a broken install.
    if from.is_some() || check_install(&installed).is_err() {
        _ = fs::remove_dir_all(&installed.folder);
        fs::rename(&unpacked.folder, &installed.folder).map_err(unwritable)?;
    }
    Ok(installed.folder)
}

fn check_install(libraries: &Libraries) -> Result<()> {
    // A platform may lack a chip's libraries altogether, but never has half of them.
    let has_any = |soc: &Soc| {
        libraries
            .stub_and_skel(*soc)
            .iter()
            .any(|path| path.exists())
    };
    let socs: Vec<Soc> = SOCS.into_iter().filter(has_any).collect();
    for finding in doctor::check_libraries(libraries, &socs) {
        finding.into_result()?;
    }
    Ok(())
}

/// Checks a wheel that lies in `source`, and unpacks all but its Python into `folder`.
fn unpack_wheel(wheel: &Wheel, source: &Path, folder: &Path) -> Result<()> {
    let path = source.join(wheel.file_name());
    let name = path.display();
    let bytes =
        fs::read(&path).map_err(|cause| error!(Io, "{name}: {cause}. Put that wheel there."))?;
    ensure!(
        hex::encode(Sha256::digest(&bytes)) == wheel.sha256,
        Input,
        "{name}: its SHA-256 is not the pinned {}. Download it again.",
        wheel.sha256
    );
    unpack(&path, bytes, |inner| {
        let is_binding = inner.to_string_lossy().contains("pybind");
        let is_script = inner.extension().is_some_and(|end| end == "py");
        if is_binding || is_script {
            None
        } else {
            Some(folder.join(inner))
        }
    })
}

/// Android's libraries are on Maven Central. We pin no hash for them, so the user brings them.
fn unpack_android(from: Option<&Path>, folder: &Path) -> Result<()> {
    let archives = from.map(android_archives_in).unwrap_or_default();
    ensure!(
        !archives.is_empty(),
        Input,
        "Android's libraries come from Maven Central. Put the .aar files of \
         com.microsoft.onnxruntime:onnxruntime-android:{RUNTIME_VERSION}, \
         com.qualcomm.qti:onnxruntime-android-qnn:{PROVIDER_VERSION} and com.qualcomm.qti:qnn-runtime:{QNN_VERSION}, \
         or the newest pair that it has, in a folder, and give it with --from."
    );
    for archive in &archives {
        unpack_android_archive(archive, folder)?;
    }
    Ok(())
}

fn android_archives_in(folder: &Path) -> Vec<PathBuf> {
    let is_archive = |path: &PathBuf| {
        path.extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("aar"))
    };
    let paths = names_in(folder).into_iter().map(|name| folder.join(name));
    paths.filter(is_archive).collect()
}

/// Puts an archive's ARM64 libraries and its licences side by side in `folder`.
fn unpack_android_archive(archive: &Path, folder: &Path) -> Result<()> {
    let name = archive.display();
    let stem = archive.file_stem().unwrap_or_default().to_string_lossy();
    if let Some(release) = stem.strip_prefix("onnxruntime-android-qnn-") {
        ensure!(
            is_newer(release, LAST_BLIND_PLUGIN),
            Unsupported,
            "{name}: up to {LAST_BLIND_PLUGIN}, this plugin finds no NPU inside an app. Bring a newer one."
        );
    }
    let bytes = fs::read(archive).map_err(|cause| error!(Io, "{name} can't be read: {cause}"))?;
    unpack(archive, bytes, |inner| {
        let is_library = inner.starts_with("jni/arm64-v8a");
        let is_licence = inner.to_string_lossy().to_uppercase().contains("LICENSE");
        if is_library || is_licence {
            Some(folder.join(inner.file_name()?))
        } else {
            None
        }
    })
}

/// Replaces Qualcomm's libraries with an SDK's, so that none is left from another release.
fn take_from_sdk(sdk: &Path, libraries: &Libraries) -> Result<()> {
    let toolchain = match libraries.platform {
        Platform::LinuxX64 => "x86_64-linux-clang",
        Platform::LinuxArm64 => "aarch64-oe-linux-gcc11.2",
        Platform::WindowsX64 => "x86_64-windows-msvc",
        Platform::WindowsArm64 => "aarch64-windows-msvc",
        Platform::Android => "aarch64-android",
    };
    let cpu_folders = [sdk.join("lib").join(toolchain)];
    let npu_folders =
        SOCS.map(|soc| sdk.join(format!("lib/hexagon-v{}/unsigned", soc.architecture)));
    let installed = libraries.qnn_folder();
    for name in names_in(&installed) {
        let lower = name.to_lowercase();
        let is_qualcomms = ["qnnhtp", "htpprepare", "qnnsystem"]
            .iter()
            .any(|part| lower.contains(part));
        if !is_qualcomms {
            continue;
        }
        let is_for_npu = lower.contains("skel") || lower.ends_with(".cat");
        let folders: &[PathBuf] = if is_for_npu {
            &npu_folders
        } else {
            &cpu_folders
        };
        let target = installed.join(&name);
        let mut candidates = folders.iter().map(|folder| folder.join(&name));
        match candidates.find(|path| path.is_file()) {
            Some(source) => files::copy(&source, &target)?,
            None => fs::remove_file(&target)
                .map_err(|cause| files::unwritable(target.display(), cause))?,
        }
    }
    Ok(())
}

/// Goes through pip, which honours the user's index, proxy and certificates.
fn download(wheel: &Wheel, folder: &Path) -> Result<()> {
    let requirement = format!("{}=={}", wheel.package, wheel.version);
    let python = if cfg!(windows) { "python" } else { "python3" };
    let remedy = "Install Python with pip, or give the wheels with `hexquant setup --from DIR`.";
    let output = Command::new(python)
        // Python would otherwise run a `pip.py` from whatever folder the user happens to be in.
        .current_dir(folder)
        .args(["-m", "pip", "download", "--quiet", "--no-deps"])
        .args(["--only-binary=:all:", "--dest", "."])
        .args(["--python-version", PYTHON])
        .args(["--platform", wheel.platform_tag])
        .arg(&requirement)
        .output()
        .map_err(|cause| error!(Io, "Python could not be started ({cause}). {remedy}"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        Io,
        "pip could not download {requirement}: {}\n{remedy}",
        log.trim()
    );
    Ok(())
}

/// Writes the files of a zip archive to where `place` says, if anywhere.
fn unpack(name: &Path, bytes: Vec<u8>, place: impl Fn(&Path) -> Option<PathBuf>) -> Result<()> {
    let unpack = || -> io::Result<()> {
        let mut archive = zip::ZipArchive::new(Cursor::new(bytes))?;
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index)?;
            if !entry.is_file() {
                continue;
            }
            let Some(path) = entry.enclosed_name().and_then(|inner| place(&inner)) else {
                continue;
            };
            fs::create_dir_all(path.parent().expect("it is inside the folder"))?;
            io::copy(&mut entry, &mut File::create(path)?)?;
        }
        Ok(())
    };
    unpack().map_err(|cause| {
        error!(
            Io,
            "{} can't be unpacked: {cause}. Check the file, and the room in the cache.",
            name.display()
        )
    })
}
