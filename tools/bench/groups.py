"""The groups of cases, by name. Each takes the Peers, and yields its cases."""

import bandwidth
import batches
import calls
import checksums
import job_checkpoint
import job_dcp
import job_kv
import job_server
import job_sharing
import job_torch
import job_transformers
import layouts
import messages
import pending
import prepared
import sweeps

from devbuf._cli.cases import counts

ANYWHERE = {"cpu": calls.cpu, "import": calls.imports, "threads": calls.threads}
ON_GPU = {
    "calls": calls.calls,
    "arrays": calls.arrays,
    "bandwidth": bandwidth.bandwidth,
    "pageable": bandwidth.pageable,
    "batches": batches.batches,
    "counts": counts,
    "blocks": batches.blocks,
    "checksums": checksums.checksums,
    "pending": pending.pending,
    "messages": messages.messages,
}
LAYOUTS = {
    "permutations": layouts.permutations,
    "host-permutations": layouts.host_permutations,
    "conversions": layouts.conversions,
}
JOBS = {
    "first-calls": calls.first_calls,
    "kv": job_kv.kv,
    "checkpoint": job_checkpoint.checkpoint,
    "torch": job_torch.torch_job,
    "dcp": job_dcp.dcp_job,
    "transformers": job_transformers.transformers_job,
    "server": job_server.serving,
    "sharing": job_sharing.sharing,
    "prepared": prepared.prepared,
}
SWEEPS = {
    "sweep-staging": sweeps.staging,
    "sweep-new-pages": sweeps.new_pages,
    "sweep-pieces": sweeps.pieces,
    "sweep-to-host": sweeps.to_host,
    "sweep-kernels": sweeps.kernels,
    "sweep-layouts": sweeps.layouts,
    "sweep-files": sweeps.files,
}
GROUPS = {**ANYWHERE, **ON_GPU, **LAYOUTS, **JOBS, **SWEEPS}
