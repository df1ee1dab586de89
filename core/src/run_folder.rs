//! The life of the folder in which a run keeps its draft and its progress.
//!
//! The command, Node and the browser each supply a [`Storage`], which only locks, opens, measures
//! and removes. [`RunFolder`] decides what becomes of the folder, and tells the user:
//!
//! | The run | The folder |
//! |---|---|
//! | Finds it locked | Is left alone, and the run is refused as busy |
//! | Finishes | Is removed, once the draft has been published |
//! | Finishes, but can't be published | Is kept |
//! | Fails for a disk or a device | Is kept if it holds anything, since another try may succeed |
//! | Fails for anything else | Is kept only if an earlier run had left something in it |
//! | Is killed or cancelled | Is kept, since no code runs |

use std::rc::Rc;

use async_trait::async_trait;

use crate::io::{Store, Workspace};
use crate::{Error, ErrorKind, Result, error};

/// What a platform must be able to do with one run's folder.
#[async_trait(?Send)]
pub trait Storage {
    /// What error messages call the folder.
    fn name(&self) -> &str;
    /// Takes the folder for this run. The result is false if another run has it.
    async fn try_lock(&mut self) -> Result<bool>;
    /// Opens a file as an earlier run left it, or else a new and empty one.
    async fn open(&self, file: &str) -> Result<Rc<dyn Store>>;
    /// The size of the files that a later run would find, without the platform's own records.
    async fn bytes_held(&self) -> Result<u64>;
    /// Whether there is free space for this many more bytes.
    async fn can_grow_by(&self, bytes: u64) -> bool;
    /// Lets go of the folder, and leaves its files for a later run.
    async fn unlock(self);
    /// Deletes the folder's files, as far as it can, and lets go of it. A published artifact stays.
    async fn remove(self);
}

#[async_trait(?Send)]
impl<S: Storage> Workspace for S {
    fn name(&self) -> &str {
        Storage::name(self)
    }

    async fn open(&self, file: &str) -> Result<Rc<dyn Store>> {
        Storage::open(self, file).await
    }

    async fn has_room(&self, bytes: u64) -> bool {
        let held = self.bytes_held().await.unwrap_or(0);
        bytes <= held || self.can_grow_by(bytes - held).await
    }
}

/// Who started the run, which decides the remedies that a message can offer.
pub enum Caller {
    /// The command has a folder for each output, which its user can open.
    Command {
        /// The output, as the user named it.
        output: String,
        /// The path of the draft.
        draft: String,
    },
    /// The npm package has a folder for each model and set of options, out of its user's sight.
    Package,
}

/// The refusal for an output that another process is writing.
pub fn output_is_busy(output: &str) -> Error {
    error!(
        Busy,
        "another hexquant is writing {output}. Wait for it, stop it, or choose another name."
    )
}

impl Caller {
    fn busy(&self) -> Error {
        match self {
            Self::Command { output, .. } => output_is_busy(output),
            Self::Package => error!(
                Busy,
                "this model is being quantized with these options already, perhaps in another tab \
                 or process. Wait for that, or cancel it."
            ),
        }
    }

    fn how_to_resume(&self, folder: &str) -> String {
        match self {
            Self::Command { .. } => {
                format!("The same command goes on from what is kept in {folder}.")
            }
            Self::Package => {
                format!("The same model and options go on from what is kept in {folder}.")
            }
        }
    }

    fn how_to_recover_draft(&self, folder: &str) -> String {
        match self {
            Self::Command { draft, .. } => {
                format!("The finished file is safe as {draft}; move it yourself.")
            }
            Self::Package => self.how_to_resume(folder),
        }
    }
}

/// A folder that one run has locked. End it with [`Self::finish`] or [`Self::abandon`].
pub struct RunFolder<S> {
    storage: S,
    caller: Caller,
    has_earlier_progress: bool,
}

impl<S: Storage> RunFolder<S> {
    /// Locks the folder, or refuses the run if another has it.
    pub async fn claim(mut storage: S, caller: Caller) -> Result<Self> {
        if !storage.try_lock().await? {
            return Err(caller.busy());
        }
        let has_earlier_progress = may_hold_progress(&storage).await;
        Ok(Self {
            storage,
            caller,
            has_earlier_progress,
        })
    }

    /// The folder, which is the run's [`Workspace`].
    pub fn storage(&self) -> &S {
        &self.storage
    }

    /// Ends a run whose draft is complete. `published` is how putting it in its place turned out.
    pub async fn finish<T>(self, published: Result<T>) -> Result<T> {
        match published {
            Ok(result) => {
                self.storage.remove().await;
                Ok(result)
            }
            Err(failure) => {
                let folder = Storage::name(&self.storage);
                let remedy = self.caller.how_to_recover_draft(folder);
                self.storage.unlock().await;
                Err(with_remedy(failure, &remedy))
            }
        }
    }

    /// Ends a run that failed, and returns the failure to show.
    pub async fn abandon(self, failure: Error) -> Error {
        let may_pass = matches!(failure.kind, ErrorKind::Io | ErrorKind::Device);
        if may_pass && may_hold_progress(&self.storage).await {
            let remedy = self.caller.how_to_resume(Storage::name(&self.storage));
            self.storage.unlock().await;
            return with_remedy(failure, &remedy);
        }
        // A mistyped option must not cost the hours that an earlier run put in.
        if self.has_earlier_progress {
            self.storage.unlock().await;
        } else {
            self.storage.remove().await;
        }
        failure
    }
}

/// A folder that can't be measured is not taken for an empty one, which would be removed.
async fn may_hold_progress(storage: &impl Storage) -> bool {
    !matches!(storage.bytes_held().await, Ok(0))
}

fn with_remedy(failure: Error, remedy: &str) -> Error {
    Error {
        kind: failure.kind,
        message: format!("{failure} {remedy}"),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use pollster::block_on;

    use super::*;
    use crate::io::MemoryFile;

    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    enum State {
        #[default]
        Unlocked,
        Locked,
        Removed,
    }

    #[derive(Default)]
    struct Disk {
        state: Cell<State>,
        held: Cell<u64>,
        free: u64,
    }

    #[async_trait(?Send)]
    impl Storage for &Disk {
        fn name(&self) -> &str {
            "a.partial"
        }

        async fn try_lock(&mut self) -> Result<bool> {
            Ok(self.state.replace(State::Locked) != State::Locked)
        }

        async fn open(&self, file: &str) -> Result<Rc<dyn Store>> {
            Ok(MemoryFile::new(file, []))
        }

        async fn bytes_held(&self) -> Result<u64> {
            Ok(self.held.get())
        }

        async fn can_grow_by(&self, bytes: u64) -> bool {
            bytes <= self.free
        }

        async fn unlock(self) {
            self.state.set(State::Unlocked);
        }

        async fn remove(self) {
            self.state.set(State::Removed);
        }
    }

    fn claim(disk: &Disk) -> Result<RunFolder<&Disk>> {
        let caller = Caller::Command {
            output: "a".into(),
            draft: "a.partial/draft".into(),
        };
        block_on(RunFolder::claim(disk, caller))
    }

    #[test]
    fn a_second_run_is_refused_and_changes_nothing() {
        let disk = Disk::default();
        let _first = claim(&disk).unwrap();
        let refusal = claim(&disk).err().unwrap();
        assert_eq!(refusal.kind, ErrorKind::Busy);
        assert_eq!(disk.state.get(), State::Locked);
    }

    #[test]
    fn a_finished_draft_is_kept_until_it_is_published() {
        let disk = Disk::default();
        let unpublished = Err::<(), _>(error!(Io, "It is full."));
        let failure = block_on(claim(&disk).unwrap().finish(unpublished)).unwrap_err();
        assert!(failure.message.contains("safe as a.partial/draft"));
        assert_eq!(disk.state.get(), State::Unlocked);

        block_on(claim(&disk).unwrap().finish(Ok(()))).unwrap();
        assert_eq!(disk.state.get(), State::Removed);
    }

    #[test]
    fn a_failed_run_keeps_only_progress_that_can_be_used() {
        use ErrorKind::{Device, Io, Recipe};
        // Each case has the failure, the bytes held before and after the run, what becomes of the
        // folder, and whether the message offers to resume.
        let cases = [
            (Io, 0, 0, State::Removed, false),
            (Io, 0, 9, State::Unlocked, true),
            (Device, 0, 9, State::Unlocked, true),
            (Recipe, 0, 9, State::Removed, false),
            (Recipe, 9, 9, State::Unlocked, false),
        ];
        for (kind, before, after, state, offers_to_resume) in cases {
            let disk = Disk::default();
            disk.held.set(before);
            let folder = claim(&disk).unwrap();
            disk.held.set(after);
            let message = "It failed.".into();
            let failure = block_on(folder.abandon(Error { kind, message }));
            assert_eq!(failure.kind, kind);
            assert_eq!(disk.state.get(), state, "{kind:?}, {before}, {after}");
            assert_eq!(failure.message.contains("goes on"), offers_to_resume);
        }
    }

    #[test]
    fn what_a_folder_holds_counts_as_room() {
        let disk = &Disk {
            held: Cell::new(60),
            free: 40,
            ..Disk::default()
        };
        assert!(block_on(disk.has_room(10)));
        assert!(block_on(disk.has_room(100)));
        assert!(!block_on(disk.has_room(101)));
    }
}
