//! Opens what a user names as MODEL: a folder, or a Hugging Face id.

use std::path::Path;
use std::rc::Rc;

use clap::Args;
use hexquant_core::checkpoint::{Checkpoint, refuse_lookalike};
use hexquant_core::io::{FileList, Folder};
use hexquant_core::{ErrorKind, Result, error};
use hexquant_qnn::files::{self, DiskFolder};

#[derive(Args)]
pub struct HubArguments {
    /// For a gated model on the Hub [default: HF_TOKEN, or the one that `hf auth login` saved]
    #[arg(long)]
    token: Option<String>,
}

pub async fn open(model: &Path, hub: &HubArguments) -> Result<Checkpoint> {
    let name = model.display();
    if model.is_file() {
        refuse_lookalike(&*files::open(model)?).await?;
        let not_whole = error!(
            Io,
            "{name} is a file. Give the folder that holds all of the model's files."
        );
        // Kyutai's Mimi is the one model that comes as a single file.
        let files = [(name.to_string(), files::open(model)?)].into();
        let alone = Checkpoint::open(Rc::new(FileList {
            name: name.to_string(),
            files,
        }))
        .await;
        return alone.map_err(|error| {
            if error.kind == ErrorKind::Io {
                not_whole
            } else {
                error
            }
        });
    }
    let folder: Option<Rc<dyn Folder>> = if model.is_dir() {
        Some(DiskFolder::new(model))
    } else {
        on_the_hub(model, hub.token.as_deref())?
    };
    let unknown = || {
        error!(
            Io,
            "{name} is not a folder. Give the model's folder, or its Hugging Face id as hf:owner/name."
        )
    };
    Checkpoint::open(folder.ok_or_else(unknown)?).await
}

#[cfg(feature = "host")]
fn on_the_hub(model: &Path, token: Option<&str>) -> Result<Option<Rc<dyn Folder>>> {
    // A mistyped path is nothing to tell a server about. An owner's folder may exist too, as `hf:` then says.
    let mistyped = model.parent().is_some_and(Path::is_dir);
    let id = model
        .to_str()
        .filter(|text| text.starts_with("hf:") || !mistyped);
    let id = id.filter(|id| hexquant_core::checkpoint::hub::ModelId::parse(id).is_some());
    id.map(|id| Ok(Rc::new(crate::hub::open(id, token)?) as Rc<dyn Folder>))
        .transpose()
}

#[cfg(not(feature = "host"))]
fn on_the_hub(_: &Path, _: Option<&str>) -> Result<Option<Rc<dyn Folder>>> {
    Ok(None)
}
