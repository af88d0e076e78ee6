//! The processes that train together. The loop asks only for sums and broadcasts, which one process
//! does trivially.

#[cfg(feature = "mpi")]
use mpi::{
    collective::SystemOperation, environment::Universe, topology::SimpleCommunicator, traits::*,
};

use crate::error::{Result, Setting, invalid};

/// What `mpirun`, `mpiexec` and `srun` set to the number of processes that they started.
const LAUNCHERS: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// This process's place among those of a data-parallel run.
pub struct Ranks {
    rank: usize,
    size: usize,
    local_rank: usize,
    local_size: usize,
    #[cfg(feature = "mpi")]
    universe: Option<Universe>,
}

impl Ranks {
    /// One process.
    pub fn alone() -> Self {
        Self {
            rank: 0,
            size: 1,
            local_rank: 0,
            local_size: 1,
            #[cfg(feature = "mpi")]
            universe: None,
        }
    }

    /// Joins the other processes if `mpirun` or `srun` started several, which needs the `mpi`
    /// feature. Call it once.
    pub fn join() -> Result<Self> {
        match LAUNCHERS
            .iter()
            .find_map(|name| std::env::var(name).ok()?.parse::<usize>().ok())
        {
            None | Some(0 | 1) => Ok(Self::alone()),
            Some(count) => Self::connect(count),
        }
    }

    #[cfg(not(feature = "mpi"))]
    fn connect(count: usize) -> Result<Self> {
        Err(invalid!(
            "started as one of {count} ranks, but this build has no MPI; rebuild with `cargo build --release --features mpi`, \
             or use {} if this process runs by itself"; Setting::Alone
        ))
    }

    #[cfg(feature = "mpi")]
    fn connect(count: usize) -> Result<Self> {
        let started = mpi::initialize_with_threading(mpi::Threading::Funneled);
        let (universe, _) =
            started.ok_or_else(|| invalid!("MPI has been started already in this process"))?;
        let world = universe.world();
        let local = universe.world().split_shared(0);
        let [rank, size, local_rank, local_size] =
            [world.rank(), world.size(), local.rank(), local.size()].map(|n| n as usize);
        drop(local);
        if size != count {
            return Err(invalid!(
                "{count} processes were started, but MPI sees {size}; under Slurm use `srun --mpi=pmix`, \
                 or use {} if this process runs by itself"; Setting::Alone
            ));
        }
        Ok(Self {
            rank,
            size,
            local_rank,
            local_size,
            universe: Some(universe),
        })
    }

    /// This process's number. Rank 0 alone downloads and writes.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's number among those on its machine, for
    /// [`Placement::Any`](crate::device::Placement::Any).
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The number of processes on this one's machine.
    pub(super) fn local_size(&self) -> usize {
        self.local_size
    }

    /// This process's share of its machine's cores.
    pub fn cores(&self) -> usize {
        let allowed = crate::device::cores();
        // A launcher that binds each rank has divided the cores already, though perhaps only by
        // socket.
        let bound = [
            "OMPI_MCA_orte_bound_at_launch",
            "PRTE_MCA_prte_bound_at_launch",
            "SLURM_CPUS_PER_TASK",
        ];
        let shared = if bound.iter().any(|name| std::env::var_os(name).is_some()) {
            sysinfo::System::physical_core_count().unwrap_or(allowed)
        } else {
            allowed
        };
        (shared / self.local_size).clamp(1, allowed)
    }

    /// Ends every process of the run at once with this status, so that none waits for ever. Alone,
    /// it does nothing.
    pub fn abort(&self, status: u8) {
        #[cfg(feature = "mpi")]
        if let Some(world) = self.world() {
            world.abort(status.into());
        }
        let _ = status;
    }

    #[cfg(feature = "mpi")]
    fn world(&self) -> Option<SimpleCommunicator> {
        self.universe.as_ref().map(Universe::world)
    }

    /// The element-wise sum over all ranks.
    pub(super) fn sum<T: Summable>(&self, values: &[T]) -> Vec<T> {
        #[cfg(feature = "mpi")]
        if let Some(world) = self.world() {
            let mut total = vec![T::default(); values.len()];
            world.all_reduce_into(values, &mut total[..], SystemOperation::sum());
            return total;
        }
        values.to_vec()
    }

    /// Whether any rank has set each of `flags`.
    pub(super) fn any<const N: usize>(&self, flags: [bool; N]) -> [bool; N] {
        let votes = self.sum(&flags.map(f64::from));
        std::array::from_fn(|index| votes[index] > 0.0)
    }

    /// The bytes that rank `root` passed.
    pub(super) fn broadcast(&self, root: usize, bytes: Vec<u8>) -> Vec<u8> {
        #[cfg(feature = "mpi")]
        if let Some(world) = self.world() {
            let root = world.process_at_rank(root as i32);
            let mut len = bytes.len() as u64;
            let mut bytes = bytes;
            root.broadcast_into(&mut len);
            bytes.resize(len as usize, 0);
            // MPI counts in 32 bits.
            bytes
                .chunks_mut(1 << 30)
                .for_each(|chunk| root.broadcast_into(chunk));
            return bytes;
        }
        let _ = root;
        bytes
    }

    /// The value that rank `root` passed.
    pub(super) fn share<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        root: usize,
        value: &T,
    ) -> Result<T> {
        let bytes = serde_json::to_vec(value).map(|bytes| self.broadcast(root, bytes));
        bytes
            .and_then(|bytes| serde_json::from_slice(&bytes))
            .map_err(|error| invalid!("the ranks run different versions: {error}"))
    }
}

#[cfg(feature = "mpi")]
pub(super) trait Summable: Copy + Default + Equivalence {}
#[cfg(not(feature = "mpi"))]
pub(super) trait Summable: Copy {}
impl Summable for f32 {}
impl Summable for f64 {}
