//! Buffers that are used again, because making one costs more than most kernels do.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Idle buffers beyond this many bytes are freed.
const POOL_BYTES: u64 = 256 << 20;

/// A buffer that goes back to the pool when dropped. Commands run in order, so it is safe to reuse at once.
pub struct DeviceBuffer {
    pub(super) buffer: wgpu::Buffer,
    pool: Pool,
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        self.pool.idle().push(self.buffer.clone());
    }
}

#[derive(Clone, Default)]
pub struct Pool {
    /// The oldest buffer comes first.
    idle: Arc<Mutex<Vec<wgpu::Buffer>>>,
}

impl Pool {
    /// Takes out the newest idle buffer of `size` bytes, if there is one.
    pub fn take(&self, size: u64) -> Option<wgpu::Buffer> {
        let mut idle = self.idle();
        let index = idle.iter().rposition(|buffer| buffer.size() == size)?;
        Some(idle.remove(index))
    }

    /// Wraps a buffer so that it comes here when it is dropped.
    pub fn lend(&self, buffer: wgpu::Buffer) -> DeviceBuffer {
        DeviceBuffer {
            buffer,
            pool: self.clone(),
        }
    }

    /// Frees the oldest buffers, which a browser would do only when its garbage collector happened to run.
    /// Every command that uses an idle buffer must have been submitted.
    pub fn trim(&self) {
        let mut idle = self.idle();
        let mut bytes: u64 = idle.iter().map(wgpu::Buffer::size).sum();
        while bytes > POOL_BYTES {
            let oldest = idle.remove(0);
            bytes -= oldest.size();
            oldest.destroy();
        }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<wgpu::Buffer>> {
        // Buffers are dropped while a panic unwinds, when a second panic would abort.
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
