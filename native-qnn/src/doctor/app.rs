//! Checks an Android app's manifest and packaging.

use std::path::Path;

use super::{Finding, RPC_LIBRARY};
use crate::files::files_under;

pub(super) const LEGACY_PACKAGING: &str =
    "Set `packaging { jniLibs { useLegacyPackaging = true } }` in the app's build.gradle.";

pub(super) fn check(module: &Path) -> [Finding; 3] {
    let read = |names: [&str; 2]| {
        names
            .map(|name| std::fs::read_to_string(module.join(name)).unwrap_or_default())
            .concat()
    };
    let manifest = read(["src/main/AndroidManifest.xml", "AndroidManifest.xml"]);
    let manifest: String = manifest
        .split("<!--")
        .enumerate()
        .map(|(index, part)| {
            if index == 0 {
                part
            } else {
                part.split_once("-->").map_or("", |(_, after)| after)
            }
        })
        .collect();
    let declared = manifest
        .split('<')
        .any(|tag| tag.starts_with("uses-native-library") && tag.contains(RPC_LIBRARY));
    let gradle = read(["build.gradle.kts", "build.gradle"]);
    let mut settings = gradle
        .lines()
        .filter_map(|line| line.split("//").next()?.split_once("useLegacyPackaging"));
    let extracted = settings.any(|(_, value)| value.contains("true"))
        || manifest.contains("extractNativeLibs=\"true\"");
    let undeclared = format!(
        "{} has no AndroidManifest.xml that declares the NPU's driver. Inside <application>, add \
         <uses-native-library android:name=\"{RPC_LIBRARY}\" android:required=\"false\" />.",
        module.display()
    );
    let packed = format!(
        "the libraries would stay inside the APK, where the runner can't read them. {LEGACY_PACKAGING}"
    );
    let mut own_libraries = files_under(&module.join("src/main/jniLibs"));
    let has_skel = own_libraries
        .any(|file| file.file_name().to_string_lossy().ends_with("Skel.so"))
        || gradle.contains("qnn-runtime") && !gradle.contains("Skel.so");
    let misaligned = "a skel is among the app's libraries, and Google Play rejects its 4 KB alignment there. Ship it as an \
        asset, with `packaging { jniLibs { excludes += \"**/libQnnHtp*Skel.so\" } }`, copy it out, and put its folder on \
        ADSP_LIBRARY_PATH.";
    [
        Finding::new(
            "The app declares the NPU's driver",
            (!declared).then_some(undeclared),
        ),
        Finding::new(
            "The app extracts its libraries",
            (!extracted).then_some(packed),
        ),
        Finding::new(
            "The app ships its skels as assets",
            has_skel.then(|| misaligned.into()),
        ),
    ]
}
