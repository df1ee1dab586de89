//! The calibration windows' activations. Those that pass a memory limit wait on disk between passes.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::artifact::checksum;
use crate::backend::Backend;
use crate::interpreter::{Frame, FrameShape};
use crate::io::{Store, Workspace};
use crate::{Result, ensure};

/// A pass reads the windows that the last one left in one of these, and leaves its own in the other.
const SPILL_FILES: [&str; 2] = ["activations-0", "activations-1"];
/// About how much of the windows is read back at once.
const BYTES_A_WAIT: u64 = 32 << 20;

pub struct Window {
    pub quantized: Frame,
    pub float: Option<Frame>,
    /// Whether weights are fitted to it, or it only widens ranges.
    pub fitted: bool,
}

/// Where a window lies in a file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parked {
    start: u64,
    len: usize,
    checksum: String,
    quantized: FrameShape,
    float: Option<FrameShape>,
    fitted: bool,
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
    /// The one being written comes first.
    files: [Rc<dyn Store>; 2],
}

impl Window {
    fn frames(&self) -> impl Iterator<Item = &Frame> {
        [&self.quantized].into_iter().chain(&self.float)
    }

    fn bytes(&self) -> u64 {
        self.frames()
            .map(|frame| 4 * frame.shape().elements() as u64)
            .sum()
    }
}

/// Appends windows to a file, for one wait on the GPU.
async fn park(backend: &dyn Backend, windows: &[&Window], file: &dyn Store) -> Result<Vec<Parked>> {
    let matrices = windows
        .iter()
        .flat_map(|window| window.frames())
        .flat_map(Frame::matrices);
    let (values, mut start) = (
        backend.read_each(&Vec::from_iter(matrices)).await?.concat(),
        file.size(),
    );
    let mut rest: &[u8] = bytemuck::cast_slice(&values);
    file.append(rest).await?;
    let describe = |window: &&Window| {
        let bytes = rest
            .split_off(..window.bytes() as usize)
            .expect("it was read");
        let (quantized, float) = (
            window.quantized.shape(),
            window.float.as_ref().map(Frame::shape),
        );
        let parked = Parked {
            start,
            len: bytes.len(),
            checksum: checksum(bytes),
            quantized,
            float,
            fitted: window.fitted,
        };
        start += window.bytes();
        parked
    };
    Ok(windows.iter().map(describe).collect())
}

impl Parked {
    /// The window's bytes, if they are as they were written.
    pub async fn read(&self, file: &dyn Store) -> Result<Vec<u8>> {
        let present = self.start.saturating_add(self.len as u64) <= file.size();
        let bytes = if present {
            file.read(self.start, self.len).await?
        } else {
            Vec::new()
        };
        ensure!(
            checksum(&bytes) == self.checksum,
            Io,
            "{} changed during the run. Try again.",
            file.name()
        );
        Ok(bytes)
    }

    async fn load(&self, backend: &dyn Backend, file: &dyn Store) -> Result<Window> {
        let bytes = self.read(file).await?;
        let mut rest = &bytes[..];
        let quantized = self.quantized.upload(backend, &mut rest);
        let float = self
            .float
            .as_ref()
            .map(|shape| shape.upload(backend, &mut rest));
        Ok(Window {
            quantized,
            float,
            fitted: self.fitted,
        })
    }
}

impl<'a> WindowSet<'a> {
    pub async fn new(
        backend: &'a dyn Backend,
        workspace: &dyn Workspace,
        memory: u64,
    ) -> Result<Self> {
        let files = [
            workspace.open(SPILL_FILES[0]).await?,
            workspace.open(SPILL_FILES[1]).await?,
        ];
        files[0].truncate(0).await?;
        Ok(Self {
            backend,
            slots: Vec::new(),
            room: memory,
            files,
        })
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub async fn push(&mut self, window: Window) -> Result<()> {
        let slot = match self.room.checked_sub(window.bytes()) {
            Some(room) => {
                self.room = room;
                Slot::Held(window)
            }
            None => Slot::Parked(
                self.files[0].clone(),
                park(self.backend, &[&window], &*self.files[0])
                    .await?
                    .remove(0),
            ),
        };
        self.slots.push(slot);
        Ok(())
    }

    /// Lets `visit` change each window, in order.
    pub async fn each(
        &mut self,
        mut visit: impl AsyncFnMut(usize, &mut Window) -> Result<()>,
    ) -> Result<()> {
        self.files.reverse();
        self.files[0].truncate(0).await?;
        for (index, slot) in std::mem::take(&mut self.slots).into_iter().enumerate() {
            let mut window = match slot {
                Slot::Held(window) => {
                    self.room += window.bytes();
                    window
                }
                Slot::Parked(file, parked) => parked.load(self.backend, &*file).await?,
            };
            visit(index, &mut window).await?;
            self.push(window).await?;
        }
        self.files[1].truncate(0).await
    }

    /// A copy of one window's quantized frame.
    pub async fn sample(&self, index: usize) -> Result<Frame> {
        Ok(match &self.slots[index] {
            Slot::Held(window) => window.quantized.duplicate(self.backend),
            Slot::Parked(file, parked) => parked.load(self.backend, &**file).await?.quantized,
        })
    }

    /// Appends a copy of every window to `target`.
    pub async fn save(&self, target: &dyn Store) -> Result<Vec<Parked>> {
        let mut saved = Vec::new();
        for slots in self
            .slots
            .chunk_by(|a, b| matches!((a, b), (Slot::Held(_), Slot::Held(_))))
        {
            let mut held = Vec::new();
            for slot in slots {
                match slot {
                    Slot::Held(window) => held.push(window),
                    Slot::Parked(file, parked) => {
                        saved.push(Parked {
                            start: target.size(),
                            ..parked.clone()
                        });
                        target.append(&parked.read(&**file).await?).await?;
                    }
                }
            }
            let largest = held.iter().map(|window| window.bytes()).fold(1, u64::max);
            for windows in held.chunks(BYTES_A_WAIT.div_ceil(largest) as usize) {
                saved.extend(park(self.backend, windows, target).await?);
            }
        }
        Ok(saved)
    }

    pub fn clear(&mut self) {
        self.slots.clear();
    }

    pub fn restore(&mut self, file: &Rc<dyn Store>, saved: &[Parked]) {
        self.slots = saved
            .iter()
            .map(|parked| Slot::Parked(file.clone(), parked.clone()))
            .collect();
    }
}
