//! The calibration windows' activations. Those that pass a memory limit wait on disk between passes.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::backend::{Backend, Matrix};
use crate::checksum::checksum;
use crate::interpreter::{Activations, ActivationsShape};
use crate::io::{Store, Workspace};
use crate::{Result, ensure};

/// About this much of the windows is read back from a GPU for one wait.
const BYTES_A_WAIT: u64 = 32 << 20;

pub struct Window {
    pub quantized: Activations,
    /// The float model runs alongside only to correct drift.
    pub float: Option<Activations>,
}

/// Where a window lies in a file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parked {
    start: u64,
    /// The length and the checksum of each matrix, in order.
    matrices: Vec<(usize, String)>,
    quantized: ActivationsShape,
    float: Option<ActivationsShape>,
}

enum Slot {
    Held(Window),
    Parked(Rc<dyn Store>, Parked),
}

pub struct WindowSet<'a> {
    backend: &'a dyn Backend,
    slots: Vec<Slot>,
    /// The bytes that more windows may take in memory.
    room: u64,
    /// A pass reads the windows that the last one left in `spare_file`, and leaves its own in this one.
    file: Rc<dyn Store>,
    spare_file: Rc<dyn Store>,
}

impl Window {
    fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let float = self.float.iter().flat_map(Activations::matrices);
        self.quantized.matrices().chain(float)
    }

    fn bytes(&self) -> u64 {
        let elements: usize = self.matrices().map(Matrix::elements).sum();
        (elements * size_of::<f32>()) as u64
    }
}

/// Appends windows to a file, for one wait on a GPU.
async fn park(backend: &dyn Backend, windows: &[&Window], file: &dyn Store) -> Result<Vec<Parked>> {
    if windows.is_empty() {
        return Ok(Vec::new());
    }
    let matrices = Vec::from_iter(windows.iter().flat_map(|window| window.matrices()));
    let values = backend.read_each(&matrices).await?;
    let checksums = backend.side_by_side(&values, |values| checksum(bytemuck::cast_slice(values)));
    let mut unwritten = values.iter().zip(checksums);
    let mut parked = Vec::new();
    for window in windows {
        let start = file.size();
        let mut matrices = Vec::new();
        for (values, checksum) in unwritten.by_ref().take(window.matrices().count()) {
            let bytes = bytemuck::cast_slice(values);
            file.append(bytes).await?;
            matrices.push((bytes.len(), checksum));
        }
        parked.push(Parked {
            start,
            matrices,
            quantized: window.quantized.shape(),
            float: window.float.as_ref().map(Activations::shape),
        });
    }
    Ok(parked)
}

impl Parked {
    /// The bytes of each matrix, if they are as they were written.
    pub async fn read(&self, file: &dyn Store) -> Result<Vec<Vec<u8>>> {
        let mut start = self.start;
        let mut matrices = Vec::new();
        for (len, expected) in &self.matrices {
            let end = start.saturating_add(*len as u64);
            let bytes = if end <= file.size() {
                file.read(start, *len).await?
            } else {
                Vec::new()
            };
            ensure!(
                checksum(&bytes) == *expected,
                Io,
                "{} changed during the run. Try again.",
                file.name()
            );
            matrices.push(bytes);
            start = end;
        }
        Ok(matrices)
    }

    async fn load(&self, backend: &dyn Backend, file: &dyn Store) -> Result<Window> {
        let matrices = self.read(file).await?;
        let mut values = matrices
            .iter()
            .map(|bytes| bytemuck::pod_collect_to_vec(bytes));
        let quantized = self.quantized.upload(backend, &mut values);
        let float = self
            .float
            .as_ref()
            .map(|shape| shape.upload(backend, &mut values));
        Ok(Window { quantized, float })
    }
}

impl<'a> WindowSet<'a> {
    /// An empty set, which holds at most `memory` bytes beside the windows that are being worked on.
    pub async fn new(
        backend: &'a dyn Backend,
        workspace: &dyn Workspace,
        memory: u64,
    ) -> Result<Self> {
        let file = workspace.open("activations-0").await?;
        let spare_file = workspace.open("activations-1").await?;
        file.truncate(0).await?;
        Ok(Self {
            backend,
            slots: Vec::new(),
            room: memory,
            file,
            spare_file,
        })
    }

    pub(super) async fn push(&mut self, window: Window) -> Result<()> {
        let slot = match self.room.checked_sub(window.bytes()) {
            Some(room) => {
                self.room = room;
                Slot::Held(window)
            }
            None => {
                let parked = park(self.backend, &[&window], &*self.file).await?.remove(0);
                Slot::Parked(self.file.clone(), parked)
            }
        };
        self.slots.push(slot);
        Ok(())
    }

    /// Lets `visit` change the windows, `len` at a time and in order. It is told the index of a batch's first window.
    pub(super) async fn each_batch(
        &mut self,
        len: usize,
        visit: &mut dyn FnMut(usize, &mut [Window]),
    ) -> Result<()> {
        std::mem::swap(&mut self.file, &mut self.spare_file);
        self.file.truncate(0).await?;
        let mut waiting = std::mem::take(&mut self.slots).into_iter();
        while waiting.len() > 0 {
            let mut batch = Vec::new();
            for slot in waiting.by_ref().take(len) {
                batch.push(self.take(slot).await?);
            }
            visit(self.slots.len(), &mut batch);
            for window in batch {
                self.push(window).await?;
            }
        }
        self.spare_file.truncate(0).await
    }

    async fn take(&mut self, slot: Slot) -> Result<Window> {
        match slot {
            Slot::Held(window) => {
                self.room += window.bytes();
                Ok(window)
            }
            Slot::Parked(file, parked) => parked.load(self.backend, &*file).await,
        }
    }

    /// One window's activations in the quantized model.
    pub(super) async fn quantized(&self, index: usize) -> Result<Activations> {
        Ok(match &self.slots[index] {
            Slot::Held(window) => window.quantized.clone(),
            Slot::Parked(file, parked) => parked.load(self.backend, &**file).await?.quantized,
        })
    }

    pub(super) fn clear(&mut self) {
        self.slots.clear();
    }

    /// Appends a copy of every window to `target`.
    pub async fn save(&self, target: &dyn Store) -> Result<Vec<Parked>> {
        let mut saved = Vec::new();
        let mut unsaved: Vec<&Window> = Vec::new();
        for slot in &self.slots {
            let unsaved_bytes: u64 = unsaved.iter().map(|window| window.bytes()).sum();
            if unsaved_bytes >= BYTES_A_WAIT || matches!(slot, Slot::Parked(..)) {
                saved.extend(park(self.backend, &std::mem::take(&mut unsaved), target).await?);
            }
            match slot {
                Slot::Held(window) => unsaved.push(window),
                Slot::Parked(file, parked) => {
                    saved.push(Parked {
                        start: target.size(),
                        ..parked.clone()
                    });
                    for bytes in parked.read(&**file).await? {
                        target.append(&bytes).await?;
                    }
                }
            }
        }
        saved.extend(park(self.backend, &unsaved, target).await?);
        Ok(saved)
    }

    /// Takes the windows that [`WindowSet::save`] left in `file`.
    pub fn restore(&mut self, file: &Rc<dyn Store>, saved: &[Parked]) {
        self.slots = saved
            .iter()
            .map(|parked| Slot::Parked(file.clone(), parked.clone()))
            .collect();
    }
}
