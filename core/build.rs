//! Hashes the sources, so that a run is resumed only by the build that began it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) {
    match path.read_dir() {
        Ok(entries) => {
            let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
            paths.sort();
            paths.iter().for_each(|path| hash_tree(path, hasher));
        }
        Err(_) => std::fs::read(path).unwrap_or_default().hash(hasher),
    }
}

fn main() {
    let mut hasher = DefaultHasher::new();
    for path in ["src", "../Cargo.lock"]
        .map(Path::new)
        .into_iter()
        .filter(|path| path.exists())
    {
        println!("cargo::rerun-if-changed={}", path.display());
        hash_tree(path, &mut hasher);
    }
    println!("cargo::rustc-env=HEXQUANT_BUILD={:016x}", hasher.finish());
}
