//! Lets the zip library, which reads at once, use a source that must be waited for. A read of bytes that
//! are not here yet fails; they are fetched, and the whole call is made again.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Seek, SeekFrom};

use zip::result::ZipResult;

use crate::io::Source;
use crate::{Result, error};

/// The zip's directory is at its end, and is read at once.
const TAIL_BYTES: u64 = 2_000_000;
const PAGE_BYTES: u64 = 4096;
/// A call is made only this many times, because the library would search the whole of a truncated file for a directory.
const MAX_CALLS: usize = 8;

pub struct Pages<'a> {
    source: &'a dyn Source,
    /// The first page is the file's tail, which is always kept. The others serve one call.
    fetched: RefCell<Vec<Page>>,
    /// Where the first read that failed in this call began.
    wanted: Cell<Option<u64>>,
}

struct Page {
    start: u64,
    bytes: Vec<u8>,
}

impl Page {
    /// Returns the page's bytes from a position in the file on, if the page holds that position.
    fn bytes_from(&self, position: u64) -> Option<&[u8]> {
        let offset = position.checked_sub(self.start)?;
        if offset >= self.bytes.len() as u64 {
            return None;
        }
        Some(&self.bytes[offset as usize..])
    }
}

pub struct Cursor<'a> {
    pages: &'a Pages<'a>,
    position: u64,
}

impl<'a> Pages<'a> {
    pub async fn new(source: &'a dyn Source) -> Result<Self> {
        let start = source.size().saturating_sub(TAIL_BYTES);
        let bytes = source.read(start, (source.size() - start) as usize).await?;
        Ok(Self {
            source,
            fetched: RefCell::new(vec![Page { start, bytes }]),
            wanted: Cell::new(None),
        })
    }

    pub fn cursor(&self) -> Cursor<'_> {
        Cursor {
            pages: self,
            position: 0,
        }
    }

    /// Makes a call into the zip library again and again, until it has had all the bytes that it wants.
    pub async fn complete<T>(&self, mut call: impl FnMut() -> ZipResult<T>) -> Result<T> {
        self.fetched.borrow_mut().truncate(1);
        for _ in 0..MAX_CALLS {
            let result = call();
            let Some(start) = self.wanted.take() else {
                match result {
                    Ok(value) => return Ok(value),
                    Err(_) => break,
                }
            };
            let len = PAGE_BYTES.min(self.source.size() - start);
            let bytes = self.source.read(start, len as usize).await?;
            self.fetched.borrow_mut().push(Page { start, bytes });
        }
        Err(error!(
            Input,
            "it is truncated, or is not the zip that PyTorch 1.6 and later save"
        ))
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.pages.source.size() {
            return Ok(0);
        }
        let fetched = self.pages.fetched.borrow();
        let found = fetched
            .iter()
            .find_map(|page| page.bytes_from(self.position));
        let Some(mut bytes) = found else {
            if self.pages.wanted.get().is_none() {
                self.pages.wanted.set(Some(self.position));
            }
            return Err(io::ErrorKind::WouldBlock.into());
        };
        let count = bytes.read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.pages.source.size().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
