//! Writes `c-api/include/hexquant.h`, and fails if that changed it, so that a stale header is noticed.

use std::error::Error;
use std::path::Path;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../c-api");
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml"))?;
    let header = cbindgen::Builder::new()
        .with_config(config)
        .with_src(folder.join("src/lib.rs"))
        .generate()?;
    let changed = header.write_to_file(folder.join("include/hexquant.h"));
    if changed {
        return Err("hexquant.h was out of date, and has been written again. Commit it.".into());
    }
    Ok(())
}
