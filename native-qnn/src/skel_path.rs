//! The environment variables that tell the NPU's loader where its half of QNN, the skel, lies.

use std::path::PathBuf;

use crate::Libraries;

pub(crate) const SKEL_PATH: &str = "ADSP_LIBRARY_PATH";
/// Where this is set, FastRPC reads it in place of the other.
pub(crate) const NEWER_SKEL_PATH: &str = "DSP_LIBRARY_PATH";
/// Where the loader looks by default. Setting its path replaces them.
pub(crate) const SYSTEM_FOLDERS: &str = "/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp;/system/lib/rfsa/adsp;/usr/lib/rfsa/adsp;/usr/lib/dsp/cdsp;/dsp";

/// The variable that the loader will read, and its value.
pub(crate) fn in_force() -> Option<(&'static str, String)> {
    [NEWER_SKEL_PATH, SKEL_PATH]
        .into_iter()
        .find_map(|name| Some((name, std::env::var(name).ok()?)))
}

pub(crate) fn folders(path: &str) -> impl Iterator<Item = PathBuf> {
    path.split(';')
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from)
}

/// Puts the libraries' folder first on the loader's path. Without this, QNN's provider sets the path only if it is unset.
///
/// # Safety
///
/// Except on Windows, no other thread may be reading the environment. So call it at the start of `main`.
#[expect(
    unsafe_code,
    reason = "the NPU's loader takes its path in no other way"
)]
pub unsafe fn set_skel_path(libraries: &Libraries) {
    let (name, earlier) = in_force().unwrap_or((SKEL_PATH, SYSTEM_FOLDERS.into()));
    let own = libraries.qnn_folder();
    let is_first = folders(&earlier).next().is_some_and(|first| first == own);
    if libraries.platform.is_device() && !is_first {
        unsafe { std::env::set_var(name, format!("{};{earlier}", own.display())) };
    }
}
