//! Runs that stop and go on, and activations that wait on disk.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use async_trait::async_trait;
use hexquant_core::backend::Backend;
use hexquant_core::backend::gpu::Tiling;
use hexquant_core::calibrate::{DRAFT, Options, Progress, Stage, quantize};
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::io::{MemoryFile, MemoryWorkspace, Sink, Source, Store, Workspace};
use hexquant_core::text::Windows;
use hexquant_core::{Result, ensure};
use pollster::block_on;

use crate::support::*;

/// Fills up after some writes. The write that fails leaves half of its bytes, as a killed process may.
struct Disk {
    files: MemoryWorkspace,
    writes_left: Rc<Cell<usize>>,
    room: u64,
}

struct FailingFile(Rc<MemoryFile>, Rc<Cell<usize>>);

#[async_trait(?Send)]
impl Workspace for Disk {
    fn name(&self) -> &str {
        "the disk"
    }

    async fn open(&self, file: &str) -> Result<Rc<dyn Store>> {
        Ok(Rc::new(FailingFile(
            self.files.file(file),
            self.writes_left.clone(),
        )))
    }

    async fn has_room(&self, bytes: u64) -> bool {
        bytes <= self.room
    }
}

#[async_trait(?Send)]
impl Source for FailingFile {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.0.read(offset, len).await
    }
}

#[async_trait(?Send)]
impl Sink for FailingFile {
    async fn append(&self, bytes: &[u8]) -> Result<()> {
        let full = self.1.replace(self.1.get().saturating_sub(1)) == 0;
        self.0
            .append(&bytes[..if full { bytes.len() / 2 } else { bytes.len() }])
            .await?;
        ensure!(!full, Io, "the disk is full");
        Ok(())
    }
}

#[async_trait(?Send)]
impl Store for FailingFile {
    async fn truncate(&self, len: u64) -> Result<()> {
        self.0.truncate(len).await
    }
}

impl Disk {
    fn new() -> Self {
        Self {
            files: MemoryWorkspace::default(),
            writes_left: Rc::default(),
            room: u64::MAX,
        }
    }

    /// The artifact, and the share of the quantizing that an earlier run had done, if this one resumed.
    fn run(
        &self,
        writes: usize,
        backend: Arc<dyn Backend>,
        checkpoint: &Checkpoint,
        options: &Options,
    ) -> Result<(Vec<u8>, Option<f32>)> {
        self.writes_left.set(writes);
        let first = RefCell::new(None::<Progress>);
        let note = |progress: Progress| _ = first.borrow_mut().get_or_insert(progress);
        block_on(quantize(backend, checkpoint, options, self, &note))?;
        let resumed = first.take().filter(|progress| progress.resumed);
        assert!(resumed.is_none_or(|progress| progress.stage == Stage::Quantize));
        Ok((
            self.files.file(DRAFT).bytes.borrow().clone(),
            resumed.map(|progress| progress.fraction),
        ))
    }
}

fn short(recipe: &str) -> Options {
    Options {
        windows: Windows {
            count: Some(3),
            len: Some(32),
        },
        ..quick(recipe)
    }
}

#[test]
fn a_run_that_stops_at_any_write_goes_on_to_the_same_bytes() {
    for (model, activation_memory) in [("qwen3", u64::MAX), ("mistral", 30_000)] {
        let (checkpoint, options) = (
            tiny(model),
            Options {
                activation_memory,
                report: true,
                ..short("auto")
            },
        );
        let (whole, mut points) = (
            quantized_bytes(cpu(), &checkpoint, &options).unwrap(),
            Vec::new(),
        );
        for writes in 0.. {
            let disk = Disk::new();
            if disk.run(writes, cpu(), &checkpoint, &options).is_ok() {
                break;
            }
            let (bytes, resumed) = disk.run(usize::MAX, cpu(), &checkpoint, &options).unwrap();
            assert!(bytes == whole, "{model}, stopped after {writes} writes");
            points.push(resumed);
        }
        points.dedup();
        // Two layers, the last norm and the head.
        assert_eq!(
            points,
            [
                None,
                Some(0.0),
                Some(0.25),
                Some(0.5),
                Some(0.75),
                Some(1.0)
            ],
            "{model}"
        );
    }
}

#[test]
fn a_run_on_the_gpu_goes_on_to_the_same_bytes() {
    let (checkpoint, options, disk) = (tiny("qwen2"), short("16a4w-block"), Disk::new());
    disk.run(45, gpu(Tiling::Registers), &checkpoint, &options)
        .unwrap_err();
    let (bytes, resumed) = disk
        .run(usize::MAX, gpu(Tiling::Registers), &checkpoint, &options)
        .unwrap();
    assert!(
        resumed == Some(0.25)
            && bytes == quantized_bytes(gpu(Tiling::Registers), &checkpoint, &options).unwrap()
    );
}

#[test]
fn only_the_same_job_is_resumed() {
    let mut files = read_files(&fixture("qwen2"));
    tensor_bytes(
        files.get_mut("model.safetensors").unwrap(),
        "model.layers.1.mlp.up_proj.weight",
    )[6] ^= 1;
    let (checkpoint, other_weights) = (tiny("qwen2"), open_files(files).unwrap());
    for (checkpoint_again, options_again) in [
        (&other_weights, short("16a4w")),
        (&checkpoint, short("16a8w")),
        (&checkpoint, quick("16a4w")),
        (
            &checkpoint,
            Options {
                seed: 1,
                ..short("16a4w")
            },
        ),
    ] {
        let disk = Disk::new();
        disk.run(60, cpu(), &checkpoint, &short("16a4w"))
            .unwrap_err();
        let (bytes, resumed) = disk
            .run(usize::MAX, cpu(), checkpoint_again, &options_again)
            .unwrap();
        assert!(
            resumed.is_none()
                && bytes == quantized_bytes(cpu(), checkpoint_again, &options_again).unwrap()
        );
    }
}

#[test]
fn damaged_progress_is_done_again() {
    let (checkpoint, options) = (tiny("qwen2"), short("16a4w"));
    let whole = quantized_bytes(cpu(), &checkpoint, &options).unwrap();
    for (file, share) in [DRAFT, "progress-0", "progress-1"]
        .into_iter()
        .flat_map(|file| [2, 50, 99].map(|share| (file, share)))
    {
        let disk = Disk::new();
        disk.run(62, cpu(), &checkpoint, &options).unwrap_err();
        let file = disk.files.file(file);
        let place = file.size() as usize * share / 100;
        file.bytes.borrow_mut()[place] ^= 4;
        assert!(
            disk.run(usize::MAX, cpu(), &checkpoint, &options)
                .unwrap()
                .0
                == whole,
            "{} at {share}%",
            file.name()
        );
    }
}

#[test]
fn activations_on_disk_change_no_bit() {
    let checkpoint = tiny("tied");
    let [held, spilled @ ..] = [u64::MAX, 500_000, 0].map(|activation_memory| {
        let disk = Disk::new();
        let (bytes, _) = disk
            .run(
                1 << 20,
                cpu(),
                &checkpoint,
                &Options {
                    activation_memory,
                    ..quick("auto")
                },
            )
            .unwrap();
        (bytes, disk.writes_left.get())
    });
    assert!(
        spilled
            .iter()
            .all(|(bytes, writes_left)| *bytes == held.0 && *writes_left < held.1)
    );
}

#[test]
fn disk_space_is_checked_before_anything_is_written() {
    let disk = Disk {
        room: 100_000,
        ..Disk::new()
    };
    assert_refused(
        disk.run(0, cpu(), &tiny("tied"), &quick("auto")),
        &["the disk has no room", "MB"],
    );
}
