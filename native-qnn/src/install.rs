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
use crate::{Libraries, Platform, SOCS, doctor, is_newer};

/// The libraries are the same in the wheels for every Python, so one is pinned.
const PYTHON: &str = "312";
const LAST_BLIND_PLUGIN: &str = "2.4.0";

/// The platform tag and SHA-256 of the `onnxruntime` wheel, and of the `onnxruntime-qnn` wheel.
fn wheels(platform: Platform) -> Option<[(&'static str, &'static str); 2]> {
    Some(match platform {
        Platform::LinuxX64 => [
            (
                "manylinux_2_28_x86_64",
                "99e1074c4b2197accd5073052a465361be17b89c093b8ffb6e6bd8f986c52df8",
            ),
            (
                "manylinux_2_35_x86_64",
                "213b8d8657f7a8e0cc00440a50925fe47eeff6044ea915f59d9302b265541134",
            ),
        ],
        Platform::LinuxArm64 => [
            (
                "manylinux_2_28_aarch64",
                "e36c187006e7a7c8b8d6d57f1a209dd63f52430dca6c282b177718ad6b841054",
            ),
            (
                "manylinux_2_34_aarch64",
                "cbdbae0f7379dc47c9960c073ca358c5aa528e068e291462db4ca2e769336875",
            ),
        ],
        Platform::WindowsX64 => [
            (
                "win_amd64",
                "efe7456952c243a05a53d5b8732953625144642c2f3989094277f6217f0c0c40",
            ),
            (
                "win_amd64",
                "d405b074e4607073ac1096e98e248a54e6994ed7100a11e080dd6aaf161d1a76",
            ),
        ],
        Platform::WindowsArm64 => [
            (
                "win_arm64",
                "64d394c69d561af3efd4d4f49dcac8f11d0ce135a20701c16d53b74056cd4cf8",
            ),
            (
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
    let sound = |libraries: &Libraries| {
        // A platform may lack a chip's libraries altogether, but never has half of them.
        let socs = SOCS.into_iter().filter(|&soc| {
            libraries
                .stub_and_skel(soc)
                .iter()
                .any(|path| path.exists())
        });
        doctor::check_libraries(libraries, &Vec::from_iter(socs))
            .into_iter()
            .try_for_each(doctor::Finding::into_result)
    };
    if from.is_none() && sound(&installed).is_ok() {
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
    match wheels(platform) {
        Some(wheels) => unpack_wheels(
            wheels,
            from.filter(|_| sdk.is_none()),
            staging.path(),
            &unpacked.folder,
        )?,
        None => unpack_android(from, &unpacked.folder)?,
    }
    if let Some(sdk) = sdk {
        take_from_sdk(sdk, &unpacked)?;
    }
    sound(&unpacked)?;
    // Another process may have finished first; anything else there is a broken install.
    if from.is_some() || sound(&installed).is_err() {
        _ = fs::remove_dir_all(&installed.folder);
        fs::rename(&unpacked.folder, &installed.folder).map_err(unwritable)?;
    }
    Ok(installed.folder)
}

fn unpack_wheels(
    wheels: [(&str, &str); 2],
    from: Option<&Path>,
    scratch: &Path,
    folder: &Path,
) -> Result<()> {
    let packages = [
        ("onnxruntime", RUNTIME_VERSION),
        ("onnxruntime_qnn", PROVIDER_VERSION),
    ];
    for ((package, version), (tag, hash)) in packages.into_iter().zip(wheels) {
        if from.is_none() {
            download(&format!("{package}=={version}"), tag, scratch)?;
        }
        let wheel = from.unwrap_or(scratch).join(format!(
            "{package}-{version}-cp{PYTHON}-cp{PYTHON}-{tag}.whl"
        ));
        let bytes = fs::read(&wheel)
            .map_err(|cause| error!(Io, "{}: {cause}. Put that wheel there.", wheel.display()))?;
        let pinned = hex::encode(Sha256::digest(&bytes)) == hash;
        ensure!(
            pinned,
            Input,
            "{}: its SHA-256 is not the pinned {hash}. Download it again.",
            wheel.display()
        );
        let is_python = |path: &Path| {
            path.to_string_lossy().contains("pybind")
                || path.extension().is_some_and(|end| end == "py")
        };
        unpack(&wheel, bytes, |path| {
            (!is_python(path)).then(|| folder.join(path))
        })?;
    }
    Ok(())
}

/// Android's libraries are on Maven Central. We pin no hash for them, so the user brings them.
fn unpack_android(from: Option<&Path>, folder: &Path) -> Result<()> {
    let archives = from
        .iter()
        .flat_map(|from| names_in(from).into_iter().map(|name| from.join(name)));
    let archives: Vec<_> = archives
        .filter(|path| {
            path.extension()
                .is_some_and(|end| end.eq_ignore_ascii_case("aar"))
        })
        .collect();
    ensure!(
        !archives.is_empty(),
        Input,
        "Android's libraries come from Maven Central. Put the .aar files of \
         com.microsoft.onnxruntime:onnxruntime-android:{RUNTIME_VERSION}, \
         com.qualcomm.qti:onnxruntime-android-qnn:{PROVIDER_VERSION} and com.qualcomm.qti:qnn-runtime:{QNN_VERSION}, \
         or the newest pair that it has, in a folder, and give it with --from."
    );
    archives.iter().try_for_each(|archive| {
        let stem = archive.file_stem().unwrap_or_default().to_string_lossy();
        let plugin = stem.strip_prefix("onnxruntime-android-qnn-");
        ensure!(
            plugin.is_none_or(|release| is_newer(release, LAST_BLIND_PLUGIN)),
            Unsupported,
            "{}: up to {LAST_BLIND_PLUGIN}, this plugin finds no NPU inside an app. Bring a newer one.",
            archive.display()
        );
        let bytes = fs::read(archive).map_err(|cause| error!(Io, "{} can't be read: {cause}", archive.display()))?;
        let is_licence = |path: &Path| path.to_string_lossy().to_uppercase().contains("LICENSE");
        unpack(archive, bytes, |path| {
            (path.starts_with("jni/arm64-v8a") || is_licence(path)).then_some(folder.join(path.file_name()?))
        })
    })
}

/// Replaces Qualcomm's libraries with an SDK's, so that none is left from another release.
fn take_from_sdk(sdk: &Path, libraries: &Libraries) -> Result<()> {
    let own = match libraries.platform {
        Platform::LinuxX64 => "x86_64-linux-clang",
        Platform::LinuxArm64 => "aarch64-oe-linux-gcc11.2",
        Platform::WindowsX64 => "x86_64-windows-msvc",
        Platform::WindowsArm64 => "aarch64-windows-msvc",
        Platform::Android => "aarch64-android",
    };
    let skels = SOCS.map(|soc| sdk.join(format!("lib/hexagon-v{}/unsigned", soc.architecture)));
    let folders: Vec<_> = [sdk.join("lib").join(own)]
        .into_iter()
        .chain(skels)
        .collect();
    for name in names_in(&libraries.qnn_folder()) {
        let (target, lower) = (libraries.qnn_folder().join(&name), name.to_lowercase());
        if lower.contains("qnnhtp") || lower.contains("htpprepare") || lower.contains("qnnsystem") {
            let searched = if lower.contains("skel") || lower.ends_with(".cat") {
                &folders[1..]
            } else {
                &folders[..1]
            };
            match searched
                .iter()
                .map(|folder| folder.join(&name))
                .find(|path| path.is_file())
            {
                Some(source) => files::copy(&source, &target)?,
                None => fs::remove_file(&target)
                    .map_err(|cause| files::unwritable(target.display(), cause))?,
            }
        }
    }
    Ok(())
}

/// Goes through pip, which honours the user's index, proxy and certificates.
fn download(requirement: &str, tag: &str, folder: &Path) -> Result<()> {
    let remedy = "Install Python with pip, or give the wheels with `hexquant setup --from DIR`.";
    let output = Command::new(if cfg!(windows) { "python" } else { "python3" })
        // Python would otherwise run a `pip.py` from whatever folder the user happens to be in.
        .current_dir(folder)
        .args([
            "-m",
            "pip",
            "download",
            "--quiet",
            "--no-deps",
            "--only-binary=:all:",
            "--dest",
            ".",
        ])
        .args(["--python-version", PYTHON, "--platform", tag, requirement])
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
            let Some(path) = entry
                .enclosed_name()
                .filter(|_| entry.is_file())
                .and_then(|path| place(&path))
            else {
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
