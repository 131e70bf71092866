-- A site's submission filter. A policy is in force while a file of its name is in
-- /etc/slurm/policies: see site_policy in tests/docker_slurm.py.

local function in_force(policy)
    local file = io.open("/etc/slurm/policies/" .. policy)
    if file then file:close() end
    return file ~= nil
end

local function objection(job)
    if job.comment == "forbidden" then
        return "This job is not permitted by site policy. Contact the help desk."
    elseif in_force("no_interactive") and (job.script == nil or job.script == "") then
        return "Interactive jobs are not allowed on this cluster. Please use sbatch."
    elseif in_force("no_mem") and job.min_mem_per_node ~= nil then
        return "Do not specify --mem: memory is allocated in proportion to CPUs."
    elseif in_force("no_exclusive") and job.shared == 0 then
        return "Exclusive jobs are not allowed on this cluster. Remove --exclusive."
    end
end

function slurm_job_submit(job, partitions, uid)
    local message = objection(job)
    if message then
        slurm.log_user("%s", message)
        return slurm.ERROR
    end
    return slurm.SUCCESS
end

function slurm_job_modify(changes, job, partitions, uid)
    return slurm.SUCCESS
end
