//! What `torch.save` writes: a zip that holds a pickle, and each storage's raw bytes.

use std::collections::BTreeMap;
use std::rc::Rc;

use zip::{CompressionMethod, ZipArchive};

use super::pages::{Cursor, Pages};
use super::pickle::{self, Id, Object, Pickle};
use super::tensor::Stored;
use crate::io::Source;
use crate::safetensors::element_bytes;
use crate::{ErrorKind, Result, ensure, error};

/// This is a hundred times what a model of 70 billion weights needs.
const MAX_PICKLE_BYTES: u64 = 16_000_000;
const MAX_TENSORS: usize = 10_000;
const MAX_NAME_BYTES: usize = 1000;
const MAX_AXES: usize = 8;
const TENSOR: &str = "torch._utils._rebuild_tensor_v2";
const PARAMETER: &str = "torch._utils._rebuild_parameter";

/// Finds the tensors of a saved dictionary, by key.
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
    let mut archive = Archive::open(&pages, file.size()).await?;

    let part = archive.locate("data.pkl").await?;
    ensure!(
        part.len <= MAX_PICKLE_BYTES,
        Unsupported,
        "its pickle is over the limit of {MAX_PICKLE_BYTES} bytes"
    );
    let bytes = file.read(part.start, part.len as usize).await?;
    let pickle = pickle::parse(&bytes, is_allowed)?;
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
        let storage = archive.locate(&format!("data/{}", view.storage)).await?;
        let stored = view
            .within(file, &storage)
            .ok_or_else(|| error!(Input, "{name:?} does not fit in its storage"))?;
        tensors.insert(name.into(), stored);
    }
    Ok(tensors)
}

/// The zip, whose parts are all in one folder.
struct Archive<'a> {
    pages: &'a Pages<'a>,
    zip: ZipArchive<Cursor<'a>>,
    folder: String,
    file_size: u64,
}

/// Where a part of the zip lies in the file.
struct Part {
    start: u64,
    len: u64,
    crc: u32,
}

impl<'a> Archive<'a> {
    async fn open(pages: &'a Pages<'a>, file_size: u64) -> Result<Self> {
        let zip = pages.complete(|| ZipArchive::new(pages.cursor())).await?;
        let folder = zip
            .file_names()
            .flatten()
            .find_map(|name| name.strip_suffix("/data.pkl").map(String::from))
            .ok_or_else(|| error!(Input, "it is a zip, but not one that PyTorch saved"))?;
        Ok(Self {
            pages,
            zip,
            folder,
            file_size,
        })
    }

    async fn locate(&mut self, name: &str) -> Result<Part> {
        let index = self.zip.index_for_name(&format!("{}/{name}", self.folder));
        let index = index.ok_or_else(|| error!(Input, "it lacks its part {name:?}"))?;
        let describe = || {
            let entry = self.zip.by_index_raw(index)?;
            let part = entry.data_start().map(|start| Part {
                start,
                len: entry.size(),
                crc: entry.crc32(),
            });
            Ok((part, entry.compression()))
        };
        let (part, compression) = self.pages.complete(describe).await?;
        ensure!(
            compression == CompressionMethod::Stored,
            Unsupported,
            "it has been compressed since it was saved"
        );
        if let Some(part) = part
            && let Some(end) = part.start.checked_add(part.len)
            && end <= self.file_size
        {
            return Ok(part);
        }
        Err(error!(Input, "it is truncated"))
    }
}

/// Tells whether a pickle of plain tensors has any need of this Python name.
fn is_allowed(name: &str) -> bool {
    name == TENSOR || name == PARAMETER || storage_type(name).is_some()
}

/// Turns the name of a storage's class into safetensors' name for its type.
fn storage_type(class: &str) -> Option<&'static str> {
    let dtype = match class.strip_prefix("torch.")?.strip_suffix("Storage")? {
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
    };
    Some(dtype)
}

/// A tensor, as a part of a storage.
struct StorageView<'a> {
    storage: &'a str,
    dtype: &'static str,
    /// How many of the storage's elements come before the tensor.
    offset: u64,
    shape: Vec<u64>,
    column_major: bool,
}

impl StorageView<'_> {
    /// Places the tensor in the file, or returns `None` if it does not fit in its storage.
    fn within(self, file: &Rc<dyn Source>, storage: &Part) -> Option<Stored> {
        // A type that we never read takes at least a byte for each element.
        let element_bytes = element_bytes(self.dtype).unwrap_or(1);
        let elements = self
            .shape
            .iter()
            .try_fold(1_u64, |count, &size| count.checked_mul(size))?;
        let start = self.offset.checked_mul(element_bytes)?;
        let len = elements.checked_mul(element_bytes)?;
        if start.checked_add(len)? > storage.len {
            return None;
        }
        // The checksum is of the whole storage, and PyTorch writes zero when it is told to skip checksums.
        let has_checksum = len == storage.len && storage.crc != 0;
        Some(Stored {
            file: file.clone(),
            start: storage.start + start,
            dtype: self.dtype.into(),
            shape: self.shape,
            column_major: self.column_major,
            crc: has_checksum.then_some(storage.crc),
        })
    }
}

/// Tells whether elements follow one another with no gaps. The axes are pairs of a size and a stride, from the
/// innermost to the outermost.
fn is_dense(axes: &mut dyn Iterator<Item = (&u64, &u64)>) -> bool {
    let mut step: u64 = 1;
    for (&size, &stride) in axes {
        // The stride of an axis with one element is never used, so it may be anything.
        if size == 1 {
            continue;
        }
        match step.checked_mul(size) {
            Some(next) if stride == step => step = next,
            _ => return false,
        }
    }
    true
}

impl Pickle {
    /// Returns the keys and values at the top, or under the one key that training scripts keep weights in.
    fn state_dict(&self) -> Option<&[[Id; 2]]> {
        let top = self.entries(self.root)?;
        for &[key, value] in top {
            if let Some("model" | "state_dict") = self.text(key) {
                return self.entries(value);
            }
        }
        Some(top)
    }

    /// Reads the call that would rebuild a tensor, if the tensor is dense.
    fn tensor(&self, id: Id) -> Option<StorageView<'_>> {
        // A parameter wraps a tensor.
        let id = match self.arguments(id, PARAMETER) {
            Some(arguments) => *arguments.first()?,
            None => id,
        };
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

        let shape = self.sizes(shape)?;
        let strides = self.sizes(strides)?;
        if shape.len() != strides.len() {
            return None;
        }
        let axes = || shape.iter().zip(&strides);
        let column_major = if is_dense(&mut axes().rev()) {
            false
        } else if shape.len() == 2 && is_dense(&mut axes()) {
            true
        } else {
            return None;
        };
        Some(StorageView {
            storage: self.text(key)?,
            dtype: storage_type(class)?,
            offset: self.count(offset)?,
            shape,
            column_major,
        })
    }

    /// Returns the arguments of a call, if it is a call to `function`.
    fn arguments(&self, id: Id, function: &str) -> Option<&[Id]> {
        let Object::Call(callee, arguments) = self.objects[id] else {
            return None;
        };
        match &self.objects[callee] {
            Object::Name(name) if name == function => self.sequence(arguments),
            _ => None,
        }
    }

    /// Reads a shape, or a list of strides.
    fn sizes(&self, id: Id) -> Option<Vec<u64>> {
        let sizes = self.sequence(id)?;
        if sizes.len() > MAX_AXES {
            return None;
        }
        sizes.iter().map(|&size| self.count(size)).collect()
    }

    fn entries(&self, id: Id) -> Option<&[[Id; 2]]> {
        match &self.objects[id] {
            Object::Dictionary(items) => Some(items.as_chunks().0),
            _ => None,
        }
    }

    fn sequence(&self, id: Id) -> Option<&[Id]> {
        match &self.objects[id] {
            Object::Sequence(items) => Some(items),
            _ => None,
        }
    }

    fn text(&self, id: Id) -> Option<&str> {
        match &self.objects[id] {
            Object::Text(text) if text.len() <= MAX_NAME_BYTES => Some(text),
            _ => None,
        }
    }

    fn count(&self, id: Id) -> Option<u64> {
        match self.objects[id] {
            Object::Integer(value) => value.try_into().ok(),
            _ => None,
        }
    }
}
