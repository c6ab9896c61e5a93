"""Each launcher is recognised from the variables that it documents."""

import pytest

from mixcomm._bootstrap import slurm
from mixcomm._bootstrap.environment import RUN_MARKER, Placement, detect, without_launchers


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


def mpi(prefix, local_size=4):
    numbers = {"RANK": 5, "SIZE": 8, "LOCAL_RANK": 1, "LOCAL_SIZE": local_size}
    return " ".join(f"{prefix}_COMM_WORLD_{name}={number}" for name, number in numbers.items())


MASTER = "MASTER_ADDR=head MASTER_PORT=29400"
PLAIN = f"RANK=5 WORLD_SIZE=8 {MASTER}"
TORCHRUN = f"{PLAIN} LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none"
DEEPSPEED = f"{PLAIN} LOCAL_RANK=1 LOCAL_SIZE=4 CROSS_RANK=1 CROSS_SIZE=2"
HYDRA = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"
SBATCH = (
    "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16 SLURM_JOB_NODELIST=n[01-09]"
)
SRUN = (
    f"{SBATCH} SLURM_STEP_ID=2 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1"
    " SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2),4 SLURM_STEP_NODELIST=n[03-04,07]"
)
ON_FIRST_NODE = f"{SRUN} SLURMD_NODENAME=n03 SLURM_LOCALID=0 SLURM_GTIDS=5,7"
ONE_TASK_A_NODE = f"{SBATCH} SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"
AZURE = "AZUREML_EXPERIMENT_ID=e AZ_BATCH_MASTER_NODE=many:6000 AZ_BATCHAI_MPI_MASTER_NODE=one"
SAGEMAKER = 'SM_TRAINING_ENV={} SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2'
STEP_PORT = slurm.step_port(variables(SRUN))


def placed(launcher, address=None, port=None, *, by_mpi=False, local=(1, 4), **more):
    return Placement(5, 8, launcher, *local, by_mpi, address, port, **more)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (PLAIN, placed("environment", "head", 29400, local=(None, None))),
        (TORCHRUN, placed("torchrun", "head", 29400)),
        (
            f"{TORCHRUN} TORCHELASTIC_USE_AGENT_STORE=True",
            placed("torchrun", "head", 29400, launcher_holds_port=True),
        ),
        (DEEPSPEED, placed("deepspeed", "head", 29400)),
        (mpi("OMPI"), placed("Open MPI", by_mpi=True)),
        (f"{mpi('OMPI')} {PLAIN}", placed("Open MPI", "head", 29400, by_mpi=True)),
        (f"{mpi('MV2')} {HYDRA}", placed("MVAPICH2", by_mpi=True)),
        (mpi("MVP"), placed("MVAPICH", by_mpi=True)),
        (HYDRA, placed("MPICH", by_mpi=True)),
        (SRUN, placed("srun", "n03", STEP_PORT)),
        (f"{SRUN} WORLD_SIZE=8 {MASTER}", placed("srun", "head", 29400)),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", placed("srun", "n03", STEP_PORT, by_mpi=True)),
        (f"{SRUN} PMIX_RANK=5", placed("srun", "n03", STEP_PORT, by_mpi=True)),
        (f"{SRUN} PMIX_RANK=5 RANK=5", placed("srun", "n03", STEP_PORT, by_mpi=True)),
        (
            f"{SRUN} PMI_RANK=5 {PLAIN} LOCAL_RANK=0",
            placed("srun", "head", 29400, by_mpi=True, local=(0, 4)),
        ),
        (
            f"{SRUN} SLURM_STEP_NUM_TASKS=6 PMIX_RANK=5 {PLAIN}",
            placed("environment", "head", 29400, local=(None, None)),
        ),
        (ON_FIRST_NODE, placed("srun", "n03", STEP_PORT, local=(0, 2), is_first_on_master=True)),
        (f"{ON_FIRST_NODE} {MASTER}", placed("srun", "head", 29400, local=(0, 2))),
        (f"{SRUN} SLURMD_NODENAME=n03", placed("srun", "n03", STEP_PORT, is_first_on_master=False)),
        (f"{AZURE} {mpi('OMPI')}", placed("Azure ML", "many", 6105, by_mpi=True)),
        (f"{AZURE} {mpi('OMPI', 8)}", placed("Azure ML", "one", 54965, by_mpi=True, local=(1, 8))),
        (f"{SAGEMAKER} {mpi('OMPI')}", placed("SageMaker", "algo-1", 7777, by_mpi=True)),
        (f"{SAGEMAKER} {mpi('OMPI')} {MASTER}", placed("SageMaker", "head", 29400, by_mpi=True)),
        (
            f"{SAGEMAKER} SM_MASTER_ADDR=head SM_MASTER_PORT=7000",
            Placement(1, 2, "SageMaker", 0, 1, False, "head", 7000),
        ),
    ],
)
def test_launcher_is_recognised(text, expected):
    assert detect(variables(text)) == expected


@pytest.mark.parametrize("inner", [TORCHRUN, DEEPSPEED, mpi("OMPI"), HYDRA, PLAIN])
@pytest.mark.parametrize("outer", [SBATCH, ONE_TASK_A_NODE])
def test_a_launcher_inside_slurm_counts(outer, inner):
    assert detect(variables(f"{outer} {inner}")) == detect(variables(inner))


@pytest.mark.parametrize("inner", [TORCHRUN, DEEPSPEED])
def test_a_launcher_inside_mpirun_counts(inner):
    outer = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2"
    assert detect(variables(f"{outer} {inner}")) == detect(variables(inner))


def test_mixcomm_run_inside_and_outside_other_launchers():
    ours = variables(f"{RUN_MARKER}=1 RANK=0 WORLD_SIZE=2")
    for other in (TORCHRUN, DEEPSPEED, mpi("OMPI"), HYDRA):
        assert detect(without_launchers(variables(other)) | ours) == Placement(0, 2, "mixcomm run")
        assert detect(ours | variables(other)) == detect(variables(other))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "RANK= WORLD_SIZE=",
        f"LOCAL_RANK=-1 {MASTER}",
        SBATCH,
        f"{SBATCH} WORLD_SIZE=16",
        f"{SBATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1",  # salloc's shell
    ],
)
def test_plain_python_has_no_launcher(text):
    assert detect(variables(text)) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("RANK=2 WORLD_SIZE=2", "RANK=2 contradicts WORLD_SIZE=2"),
        ("RANK=1", "RANK=1 is set, but WORLD_SIZE is not"),
        ("WORLD_SIZE=4", "WORLD_SIZE=4 is set, but RANK is not"),
        ("RANK=one WORLD_SIZE=2", "RANK='one'"),
        ("RANK=-1 WORLD_SIZE=2", "RANK='-1'"),
        (f"{TORCHRUN} LOCAL_RANK=4", "LOCAL_RANK=4 contradicts LOCAL_WORLD_SIZE=4"),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=9", "LOCAL_WORLD_SIZE=9 contradicts WORLD_SIZE=8"),
        (f"{PLAIN} MASTER_PORT=70000", "MASTER_PORT=70000"),
        (f"{mpi('OMPI')} RANK=0 WORLD_SIZE=8", "RANK=0 contradicts OMPI_COMM_WORLD_RANK=5"),
        (f"{HYDRA} WORLD_SIZE=2", "WORLD_SIZE=2 contradicts PMI_SIZE=8"),
        (f"{SRUN} SLURM_STEP_NODELIST=n[1-", "SLURM_STEP_NODELIST: .* not a node list"),
        (f"{SAGEMAKER} SM_CURRENT_HOST=algo-3", "algo-3 is not among SM_HOSTS"),
        ("SM_HOSTS=algo-1", "expected a JSON list"),
    ],
)
def test_contradictions_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        detect(variables(text))


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("login", "login"),
        ("a,b-1.example", "a b-1.example"),
        ("gpu[08-10,12],cpu3", "gpu08 gpu09 gpu10 gpu12 cpu3"),
        ("n[9-11]-ib", "n9-ib n10-ib n11-ib"),
        ("r[1-2]n[01,03]", "r1n01 r1n03 r2n01 r2n03"),
    ],
)
def test_node_lists(nodes, names):
    assert list(slurm.expand_nodes(nodes)) == names.split()


def test_neighbouring_slurm_steps_get_different_ports():
    steps = [f"SLURM_JOB_ID={job} SLURM_STEP_ID={step}" for job in range(20) for step in range(20)]
    assert len({slurm.step_port(variables(step)) for step in steps}) == len(steps)
