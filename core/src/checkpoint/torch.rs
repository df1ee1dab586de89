//! What `torch.save` writes: a zip that holds a pickle, and each storage's raw bytes.

use std::collections::BTreeMap;
use std::rc::Rc;

use zip::{CompressionMethod, ZipArchive};

use super::pages::Pages;
use super::pickle::{self, Id, Object, Pickle};
use super::tensor::Stored;
use crate::io::Source;
use crate::safetensors::element_bytes;
use crate::{ErrorKind, Result, ensure, error};

/// A hundred times what a model of 70 billion weights needs.
const MAX_PICKLE_BYTES: u64 = 16_000_000;
const MAX_TENSORS: usize = 10_000;
const MAX_NAME_BYTES: usize = 1000;
const TENSOR: &str = "torch._utils._rebuild_tensor_v2";
const PARAMETER: &str = "torch._utils._rebuild_parameter";

/// The tensors of a saved dictionary, by key.
pub async fn read(file: Rc<dyn Source>) -> Result<BTreeMap<String, Stored>> {
    read_tensors(&file).await.map_err(|error| match error.kind {
        ErrorKind::Input => error!(Input, "{}: {error}. Download the file again.", file.name()),
        ErrorKind::Unsupported => error!(
            Unsupported,
            "{}: {error}. Bring a plain state dict.",
            file.name()
        ),
        _ => error,
    })
}

async fn read_tensors(file: &Rc<dyn Source>) -> Result<BTreeMap<String, Stored>> {
    let pages = Pages::new(&**file).await?;
    let mut archive = pages.complete(|| ZipArchive::new(pages.cursor())).await?;
    let names: Vec<String> = archive
        .file_names()
        .flatten()
        .map(|name| name.to_string())
        .collect();
    let prefix = names.iter().find_map(|name| name.strip_suffix("/data.pkl"));
    let prefix =
        prefix.ok_or_else(|| error!(Input, "it is a zip, but not one that PyTorch saved"))?;
    let mut locate = async |name: &str| -> Result<(u64, u64, u32)> {
        let index = archive.index_for_name(&format!("{prefix}/{name}"));
        let index = index.ok_or_else(|| error!(Input, "it lacks its part {name:?}"))?;
        let describe = || {
            let entry = archive.by_index_raw(index)?;
            Ok((
                entry.data_start().unwrap_or(u64::MAX),
                entry.size(),
                entry.crc32(),
                entry.compression(),
            ))
        };
        let (start, len, crc, compression) = pages.complete(describe).await?;
        ensure!(
            compression == CompressionMethod::Stored,
            Unsupported,
            "it has been compressed since it was saved"
        );
        ensure!(
            start.checked_add(len).is_some_and(|end| end <= file.size()),
            Input,
            "it is truncated"
        );
        Ok((start, len, crc))
    };

    let (start, len, _) = locate("data.pkl").await?;
    ensure!(
        len <= MAX_PICKLE_BYTES,
        Unsupported,
        "its pickle is over the limit of {MAX_PICKLE_BYTES} bytes"
    );
    let is_allowed =
        |name: &str| [TENSOR, PARAMETER].contains(&name) || storage_type(name).is_some();
    let pickle = pickle::parse(&file.read(start, len as usize).await?, is_allowed)?;
    let entries = pickle
        .state_dict()
        .ok_or_else(|| error!(Unsupported, "it does not hold a dictionary of tensors"))?;
    ensure!(
        entries.len() <= MAX_TENSORS,
        Unsupported,
        "it has more than {MAX_TENSORS} tensors"
    );
    let mut tensors = BTreeMap::new();
    for &[key, value] in entries {
        let name = pickle
            .text(key)
            .ok_or_else(|| error!(Unsupported, "one of its keys is not a name"))?;
        let view = pickle
            .tensor(value)
            .ok_or_else(|| error!(Unsupported, "{name:?} is not a dense tensor"))?;
        let ((start, len, crc), size) = (
            locate(&format!("data/{}", view.storage)).await?,
            element_bytes(view.dtype),
        );
        let bytes = |elements: Option<u64>| elements?.checked_mul(size.unwrap_or(1));
        let count = view
            .shape
            .iter()
            .try_fold(1_u64, |count, &size| count.checked_mul(size));
        let end = bytes(count.and_then(|count| count.checked_add(view.offset)));
        ensure!(
            end.is_some_and(|end| end <= len),
            Input,
            "{name:?} does not fit in its storage"
        );
        let stored = Stored {
            file: file.clone(),
            start: start + bytes(Some(view.offset)).expect("it is before the end"),
            dtype: view.dtype.into(),
            shape: view.shape,
            column_major: view.column_major,
            // PyTorch writes zero when it is told to skip checksums.
            crc: Some(crc).filter(|&crc| crc != 0 && bytes(count) == Some(len)),
        };
        tensors.insert(name.into(), stored);
    }
    Ok(tensors)
}

fn storage_type(name: &str) -> Option<&'static str> {
    Some(
        match name.strip_prefix("torch.")?.strip_suffix("Storage")? {
            "Double" => "F64",
            "Float" => "F32",
            "Half" => "F16",
            "BFloat16" => "BF16",
            "Char" => "I8",
            "Byte" => "U8",
            "Int" => "I32",
            "Long" => "I64",
            "Bool" => "BOOL",
            _ => return None,
        },
    )
}

/// A tensor, as a part of a storage.
struct StorageView<'a> {
    storage: &'a str,
    dtype: &'static str,
    offset: u64,
    shape: Vec<u64>,
    column_major: bool,
}

impl Pickle {
    /// The keys and values at the top, or under the one key that training scripts keep weights in.
    fn state_dict(&self) -> Option<&[[Id; 2]]> {
        let entries = |id: Id| match &self.objects[id] {
            Object::Dictionary(items) => Some(items.as_chunks().0),
            _ => None,
        };
        let top = entries(self.root)?;
        let nested = top
            .iter()
            .find(|&&[key, _]| matches!(self.text(key), Some("model" | "state_dict")));
        nested.map_or(Some(top), |&[_, value]| entries(value))
    }

    fn tensor(&self, id: Id) -> Option<StorageView<'_>> {
        let id = self
            .arguments(id, PARAMETER)
            .map_or(Some(id), |arguments| arguments.first().copied())?;
        let &[storage, offset, shape, strides, ..] = self.arguments(id, TENSOR)? else {
            return None;
        };
        let Object::Persistent(storage) = self.objects[storage] else {
            return None;
        };
        let &[_, class, key, ..] = self.sequence(storage)? else {
            return None;
        };
        let Object::Name(class) = &self.objects[class] else {
            return None;
        };
        let [shape, strides]: [Option<Vec<u64>>; 2] = [shape, strides].map(|id| {
            self.sequence(id)
                .filter(|sizes| sizes.len() <= 8)?
                .iter()
                .map(|&size| self.count(size))
                .collect()
        });
        let (shape, strides) = (shape?, strides?);
        let is_dense = |axes: &mut dyn Iterator<Item = (&u64, &u64)>| {
            axes.filter(|(size, _)| **size != 1)
                .try_fold(1, |step, (&size, &stride)| {
                    size.checked_mul(step).filter(|_| stride == step)
                })
                .is_some()
        };
        let column_major = !is_dense(&mut shape.iter().zip(&strides).rev());
        let dense = !column_major || shape.len() == 2 && is_dense(&mut shape.iter().zip(&strides));
        let (storage, dtype, offset) = (self.text(key)?, storage_type(class)?, self.count(offset)?);
        (dense && shape.len() == strides.len()).then_some(StorageView {
            storage,
            dtype,
            offset,
            shape,
            column_major,
        })
    }

    fn arguments(&self, id: Id, function: &str) -> Option<&[Id]> {
        let Object::Call(callee, arguments) = self.objects[id] else {
            return None;
        };
        self.sequence(arguments)
            .filter(|_| matches!(&self.objects[callee], Object::Name(name) if name == function))
    }

    fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Object::Sequence(items) = &self.objects[id] {
            Some(items)
        } else {
            None
        }
    }

    fn text(&self, id: Id) -> Option<&str> {
        let Object::Text(text) = &self.objects[id] else {
            return None;
        };
        (text.len() <= MAX_NAME_BYTES).then_some(text)
    }

    fn count(&self, id: Id) -> Option<u64> {
        if let Object::Integer(value) = self.objects[id] {
            value.try_into().ok()
        } else {
            None
        }
    }
}
