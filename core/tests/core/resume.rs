//! Runs that stop and go on, and activations that wait on disk.

use std::cell::OnceCell;
use std::sync::Arc;

use hexquant_core::Result;
use hexquant_core::backend::Backend;
use hexquant_core::backend::gpu::Tiling;
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::io::Source;
use hexquant_core::job::{DRAFT, Options, Progress, Stage, quantize};
use pollster::block_on;

use crate::disk::Disk;
use crate::support::*;

/// This is far more than a tiny model's activations take.
const AMPLE_MEMORY: u64 = 1 << 30;

/// A run that can be made several times, on any disk.
#[derive(Clone)]
struct Run<'a> {
    backend: Arc<dyn Backend>,
    checkpoint: &'a Checkpoint,
    options: &'a Options,
}

struct Finished {
    bytes: Vec<u8>,
    /// If the run resumed, this is the share of the quantizing that an earlier one had done.
    resumed_at: Option<f32>,
}

impl<'a> Run<'a> {
    fn on_cpu(checkpoint: &'a Checkpoint, options: &'a Options) -> Self {
        Self {
            backend: cpu(),
            checkpoint,
            options,
        }
    }

    fn attempt(&self, disk: &Disk) -> Result<Finished> {
        let first_progress = OnceCell::new();
        let note = |progress: Progress| {
            first_progress.get_or_init(|| progress);
        };
        let backend = self.backend.clone();
        block_on(quantize(
            backend,
            self.checkpoint,
            self.options,
            disk,
            &note,
        ))?;

        let first = first_progress.into_inner().unwrap();
        let mut resumed_at = None;
        if first.resumed {
            assert_eq!(first.stage, Stage::Quantize);
            resumed_at = Some(first.fraction);
        }
        let bytes = disk.files.file(DRAFT).bytes.borrow().clone();
        Ok(Finished { bytes, resumed_at })
    }

    /// The disk as a failure after this many writes leaves it, unless the run needs no more than that.
    fn stopped_after(&self, writes: usize) -> Option<Disk> {
        let disk = Disk::default();
        disk.allow_writes(Some(writes));
        match self.attempt(&disk) {
            Ok(_) => None,
            Err(_) => Some(disk),
        }
    }

    fn finish_on(&self, disk: &Disk) -> Finished {
        disk.allow_writes(None);
        self.attempt(disk).unwrap()
    }

    /// The artifact of a run that never stops.
    fn uninterrupted(&self) -> Vec<u8> {
        quantized_bytes(self.backend.clone(), self.checkpoint, self.options).unwrap()
    }
}

fn short(recipe: &str) -> Options {
    Options {
        windows: windows_of(3, 32),
        ..quick(recipe)
    }
}

#[test]
fn a_run_that_stops_at_any_write_goes_on_to_the_same_bytes() {
    for (model, activation_memory) in [("qwen3", AMPLE_MEMORY), ("mistral", 30_000)] {
        let checkpoint = tiny(model);
        let options = Options {
            activation_memory,
            report: true,
            ..short("auto")
        };
        let run = Run::on_cpu(&checkpoint, &options);
        let whole = run.uninterrupted();
        let mut resumed_at = Vec::new();
        for writes in 0.. {
            let Some(disk) = run.stopped_after(writes) else {
                break;
            };
            let finished = run.finish_on(&disk);
            assert!(
                finished.bytes == whole,
                "{model}, stopped after {writes} writes"
            );
            resumed_at.push(finished.resumed_at);
        }
        resumed_at.dedup();
        // The earliest stops leave nothing to go on from. The four steps are two layers, the last norm and the head.
        let mut expected = vec![None];
        expected.extend([0.0, 0.25, 0.5, 0.75, 1.0].map(Some));
        assert_eq!(resumed_at, expected, "{model}");
    }
}

#[test]
fn a_run_on_the_gpu_goes_on_to_the_same_bytes() {
    const WRITES_INTO_SECOND_LAYER: usize = 45;
    let run = Run {
        backend: gpu(Tiling::Registers),
        checkpoint: &tiny("qwen2"),
        options: &short("16a4w-block"),
    };
    let disk = run.stopped_after(WRITES_INTO_SECOND_LAYER).unwrap();
    // A new process would open the device again.
    let on_new_device = || Run {
        backend: gpu(Tiling::Registers),
        ..run.clone()
    };
    let finished = on_new_device().finish_on(&disk);
    assert_eq!(finished.resumed_at, Some(0.25));
    assert!(finished.bytes == on_new_device().uninterrupted());
}

#[test]
fn only_the_same_job_is_resumed() {
    const WRITES: usize = 60;
    let checkpoint = tiny("qwen2");
    let options = short("16a4w");
    let first = Run::on_cpu(&checkpoint, &options);
    let same = first.finish_on(&first.stopped_after(WRITES).unwrap());
    assert!(same.resumed_at.is_some());

    let mut files = read_files(&fixture("qwen2"));
    weight_bytes(&mut files, "model.layers.1.mlp.up_proj.weight")[6] ^= 1;
    let other_weights = open_files(files).unwrap();
    let other_recipe = short("16a8w");
    let other_windows = quick("16a4w");
    let other_seed = Options {
        seed: 1,
        ..short("16a4w")
    };
    for second in [
        Run::on_cpu(&other_weights, &options),
        Run::on_cpu(&checkpoint, &other_recipe),
        Run::on_cpu(&checkpoint, &other_windows),
        Run::on_cpu(&checkpoint, &other_seed),
    ] {
        let finished = second.finish_on(&first.stopped_after(WRITES).unwrap());
        assert_eq!(finished.resumed_at, None);
        assert!(finished.bytes == second.uninterrupted());
    }
}

#[test]
fn damaged_progress_is_done_again() {
    const WRITES: usize = 62;
    let checkpoint = tiny("qwen2");
    let options = short("16a4w");
    let run = Run::on_cpu(&checkpoint, &options);
    let whole = run.uninterrupted();
    for name in [DRAFT, "progress-0", "progress-1"] {
        for percent in [2, 50, 99] {
            let disk = run.stopped_after(WRITES).unwrap();
            let file = disk.files.file(name);
            let place = file.size() as usize * percent / 100;
            file.bytes.borrow_mut()[place] ^= 4;
            assert!(run.finish_on(&disk).bytes == whole, "{name} at {percent}%");
        }
    }
}

#[test]
fn activations_on_disk_change_no_bit() {
    let checkpoint = tiny("tied");
    let run_within = |activation_memory, disk: &Disk| {
        let options = Options {
            activation_memory,
            ..quick("auto")
        };
        Run::on_cpu(&checkpoint, &options).finish_on(disk).bytes
    };
    let idle_disk = Disk::default();
    let held = run_within(AMPLE_MEMORY, &idle_disk);
    for memory in [500_000, 0] {
        let busy_disk = Disk::default();
        assert!(run_within(memory, &busy_disk) == held, "{memory} bytes");
        assert!(busy_disk.writes_made() > idle_disk.writes_made());
    }
}

#[test]
fn disk_space_is_checked_before_anything_is_written() {
    let disk = Disk::with_room(100_000);
    disk.allow_writes(Some(0));
    assert_refused(
        Run::on_cpu(&tiny("tied"), &quick("auto")).attempt(&disk),
        &["the disk has no room", "MB"],
    );
}
