; The launch-table walker and its worker threads. Everything else on the CPU is generated.
;
; A launch is a row of i64: kernel, tasks, how many i64 further on its arguments start. A kernel is called
; once for each task.
; Each thread is dealt a range of the tasks. It takes them from the front, and then steals from the back of the
; others'. So a thread seldom waits for another's cache, and mostly reads the rows that it wrote itself.
; The pool is i64 fields, each group on a cache line of its own:
;    0  done    tasks that workers have finished
;   16  run     bases, scratch, bytes of scratch for each thread, threads
;   32  owned   1 while a run has the pool. A run that finds it taken works alone.
;   48  queues  16 fields for each thread: its range, as end << 32 | next, and the launch. Whoever narrows a
;               range has taken a task, and only then reads the launch and the run. Those cannot change until
;               that task is counted in `done`.

declare i32 @sched_yield()
declare i64 @llvm.umin.i64(i64, i64)
declare i32 @clock_gettime(i32, ptr)
PAUSE_DECLARATION

; Waits a moment. After some 50 microseconds it starts to give the core up now and then, in case the thread
; that it waits for needs it.
define internal void @relax(i64 %round) nounwind {
  PAUSE_CALL
  %low = and i64 %round, 255
  %turn = icmp eq i64 %low, 0
  %long = icmp uge i64 %round, 2048
  %due = and i1 %turn, %long
  br i1 %due, label %yield, label %end
yield:
  call i32 @sched_yield()
  br label %end
end:
  ret void
}

define internal ptr @queue(ptr %pool, i64 %thread) nounwind {
  %queues = getelementptr i64, ptr %pool, i64 48
  %queue = getelementptr [16 x i64], ptr %queues, i64 %thread
  ret ptr %queue
}

; Runs tasks from the queue of `victim` until it is empty, and returns how many.
define internal i64 @drain(ptr %pool, i64 %victim, i64 %thread) nounwind {
entry:
  %queue = call ptr @queue(ptr %pool, i64 %victim)
  %is.own = icmp eq i64 %victim, %thread
  br label %look
look:
  %count = phi i64 [0, %entry], [%count, %take], [%counted, %run]
  %previous = phi i64 [-1, %entry], [%previous, %take], [%task, %run]
  %range = load atomic i64, ptr %queue monotonic, align 8
  %next = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %some = icmp ult i64 %next, %end
  br i1 %some, label %take, label %empty
take:
  %change = select i1 %is.own, i64 1, i64 -4294967296
  %narrowed = add i64 %range, %change
  %exchange = cmpxchg ptr %queue, i64 %range, i64 %narrowed acq_rel monotonic
  %taken = extractvalue { i64, i1 } %exchange, 1
  br i1 %taken, label %run, label %look
run:
  %last = sub i64 %end, 1
  %task = select i1 %is.own, i64 %next, i64 %last
  %job.at = getelementptr i64, ptr %pool, i64 16
  %job = load { ptr, ptr, i64 }, ptr %job.at
  %bases = extractvalue { ptr, ptr, i64 } %job, 0
  %scratch = extractvalue { ptr, ptr, i64 } %job, 1
  %stride = extractvalue { ptr, ptr, i64 } %job, 2
  %launch.field = getelementptr i64, ptr %queue, i64 1
  %launch.at = load ptr, ptr %launch.field
  %launch = load { ptr, i64, i64 }, ptr %launch.at
  %kernel = extractvalue { ptr, i64, i64 } %launch, 0
  %distance = extractvalue { ptr, i64, i64 } %launch, 2
  %arguments = getelementptr i64, ptr %launch.at, i64 %distance
  %offset = mul i64 %thread, %stride
  %own = getelementptr i8, ptr %scratch, i64 %offset
  call void %kernel(ptr %arguments, ptr %bases, i64 %task, ptr %own, i64 %previous)
  %counted = add i64 %count, 1
  br label %look
empty:
  ret i64 %count
}

; Drains the queues of the next `victims` threads, and returns how many tasks they had.
define internal i64 @steal(ptr %pool, i64 %thread, i64 %threads, i64 %victims) nounwind {
entry:
  br label %next
next:
  %step = phi i64 [1, %entry], [%further, %next]
  %count = phi i64 [0, %entry], [%counted, %next]
  %beyond = add i64 %thread, %step
  %victim = urem i64 %beyond, %threads
  %stolen = call i64 @drain(ptr %pool, i64 %victim, i64 %thread)
  %counted = add i64 %count, %stolen
  %further = add i64 %step, 1
  %more = icmp ult i64 %step, %victims
  br i1 %more, label %next, label %end
end:
  ret i64 %counted
}

; A worker's life between two sleeps. It returns after `patience` idle rounds outside any run.
define void @work(ptr %pool, i64 %thread, i64 %patience) nounwind {
entry:
  %threads.at = getelementptr i64, ptr %pool, i64 19
  %owned.at = getelementptr i64, ptr %pool, i64 32
  br label %try
try:
  %idle = phi i64 [0, %entry], [0, %help], [%longer, %wait]
  %own = call i64 @drain(ptr %pool, i64 %thread, i64 %thread)
  %worked = icmp ne i64 %own, 0
  br i1 %worked, label %help, label %wait
help:
  %threads = load i64, ptr %threads.at
  %others = sub i64 %threads, 1
  %victims = call i64 @llvm.umin.i64(i64 %others, i64 8)
  %stolen = call i64 @steal(ptr %pool, i64 %thread, i64 %threads, i64 %victims)
  %count = add i64 %own, %stolen
  atomicrmw add ptr %pool, i64 %count release
  br label %try
wait:
  call void @relax(i64 %idle)
  %longer = add i64 %idle, 1
  %owned = load atomic i64, ptr %owned.at monotonic, align 8
  %running = icmp ne i64 %owned, 0
  %patient = icmp ult i64 %idle, %patience
  %stay = or i1 %running, %patient
  br i1 %stay, label %try, label %end
end:
  ret void
}

define internal void @share(ptr %pool, ptr %launch, i64 %tasks, i64 %threads) nounwind {
entry:
  store atomic i64 0, ptr %pool monotonic, align 8
  %others = sub i64 %threads, 1
  br label %deal
deal:
  %thread = phi i64 [0, %entry], [%following, %deal]
  %first = phi i64 [0, %entry], [%stop, %deal]
  %following = add i64 %thread, 1
  %scaled = mul i64 %following, %tasks
  %raised = add i64 %scaled, %others
  %stop = udiv i64 %raised, %threads
  %high = shl i64 %stop, 32
  %range = or i64 %high, %first
  %queue = call ptr @queue(ptr %pool, i64 %thread)
  %launch.field = getelementptr i64, ptr %queue, i64 1
  store ptr %launch, ptr %launch.field
  store atomic i64 %range, ptr %queue release, align 8
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %deal, label %help
help:
  %own = call i64 @drain(ptr %pool, i64 0, i64 0)
  %stolen = call i64 @steal(ptr %pool, i64 0, i64 %threads, i64 %others)
  %count = add i64 %own, %stolen
  %left = sub i64 %tasks, %count
  br label %check
check:
  %round = phi i64 [0, %help], [%next, %wait]
  %done = load atomic i64, ptr %pool acquire, align 8
  %finished = icmp eq i64 %done, %left
  br i1 %finished, label %end, label %wait
wait:
  call void @relax(i64 %round)
  %next = add i64 %round, 1
  br label %check
end:
  ret void
}

define internal void @run_alone(ptr %kernel, ptr %arguments, ptr %bases, ptr %scratch, i64 %tasks) nounwind {
entry:
  br label %test
test:
  %task = phi i64 [0, %entry], [%next, %run]
  %more = icmp slt i64 %task, %tasks
  br i1 %more, label %run, label %end
run:
  %previous = sub i64 %task, 1
  call void %kernel(ptr %arguments, ptr %bases, i64 %task, ptr %scratch, i64 %previous)
  %next = add i64 %task, 1
  br label %test
end:
  ret void
}

; Whether any of the checks' results is an index, and not the lowest i64, which stands for none.
define internal i1 @any_fault(ptr %checks, i64 %count) nounwind {
entry:
  br label %test
test:
  %at = phi i64 [0, %entry], [%next, %read]
  %more = icmp slt i64 %at, %count
  br i1 %more, label %read, label %end
read:
  %check.at = getelementptr i64, ptr %checks, i64 %at
  %check = load i64, ptr %check.at
  %next = add i64 %at, 1
  %clean = icmp eq i64 %check, -9223372036854775808
  br i1 %clean, label %test, label %end
end:
  ret i1 %more
}

; Nanoseconds on CLOCK_MONOTONIC_COARSE, which is read without a system call or a timer.
define internal i64 @now() nounwind {
  %time.at = alloca { i64, i64 }
  call i32 @clock_gettime(i32 6, ptr %time.at)
  %time = load { i64, i64 }, ptr %time.at
  %seconds = extractvalue { i64, i64 } %time, 0
  %rest = extractvalue { i64, i64 } %time, 1
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %rest
  ret i64 %total
}

; Runs launches. After a tenth of a second it returns 1, so that Python can handle signals, and the next call
; goes on from there; but never once state has been written.
; `table` is: pool, the first launch that writes state, checks, threads, bytes of scratch for each thread, rows.
; `bases` is: the arena, whose first bytes are the scratch; the checks' address, which is filled in here;
; the next launch; the launch to stop before; the checks.
define i64 @walk(ptr %table, ptr %bases) nounwind {
entry:
  %head = load { ptr, i64, i64, i64, i64 }, ptr %table
  %pool = extractvalue { ptr, i64, i64, i64, i64 } %head, 0
  %harmless = extractvalue { ptr, i64, i64, i64, i64 } %head, 1
  %checks = extractvalue { ptr, i64, i64, i64, i64 } %head, 2
  %threads = extractvalue { ptr, i64, i64, i64, i64 } %head, 3
  %stride = extractvalue { ptr, i64, i64, i64, i64 } %head, 4
  %rows = getelementptr i64, ptr %table, i64 5
  %homes = load { ptr, ptr, i64, i64 }, ptr %bases
  %scratch = extractvalue { ptr, ptr, i64, i64 } %homes, 0
  %first = extractvalue { ptr, ptr, i64, i64 } %homes, 2
  %launches = extractvalue { ptr, ptr, i64, i64 } %homes, 3
  %checks.home = getelementptr i64, ptr %bases, i64 1
  %next.at = getelementptr i64, ptr %bases, i64 2
  %checks.at = getelementptr i64, ptr %bases, i64 4
  store ptr %checks.at, ptr %checks.home
  %began = call i64 @now()
  %deadline = add i64 %began, 100000000
  %owned.at = getelementptr i64, ptr %pool, i64 32
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %ask, label %start
ask:
  %exchange = cmpxchg ptr %owned.at, i64 0, i64 1 acquire monotonic
  %granted = extractvalue { i64, i1 } %exchange, 1
  br i1 %granted, label %publish, label %start
publish:
  %bases.field = getelementptr i64, ptr %pool, i64 16
  %scratch.field = getelementptr i64, ptr %pool, i64 17
  %stride.field = getelementptr i64, ptr %pool, i64 18
  %threads.field = getelementptr i64, ptr %pool, i64 19
  store ptr %bases, ptr %bases.field
  store ptr %scratch, ptr %scratch.field
  store i64 %stride, ptr %stride.field
  store i64 %threads, ptr %threads.field
  br label %start
start:
  %owner = phi i1 [false, %entry], [false, %ask], [true, %publish]
  br label %test
test:
  %at = phi i64 [%first, %start], [%next, %together], [%next, %alone]
  %more = icmp slt i64 %at, %launches
  br i1 %more, label %open, label %finish
open:
  %begun = icmp sgt i64 %at, %first
  %unwritten = icmp sle i64 %at, %harmless
  %stoppable = and i1 %begun, %unwritten
  br i1 %stoppable, label %clock, label %gate
clock:
  %time = call i64 @now()
  %late = icmp sgt i64 %time, %deadline
  br i1 %late, label %finish, label %gate
gate:
  %writes = icmp eq i64 %at, %harmless
  br i1 %writes, label %inspect, label %launch
inspect:
  %fault = call i1 @any_fault(ptr %checks.at, i64 %checks)
  br i1 %fault, label %finish, label %launch
launch:
  %row.at = getelementptr { ptr, i64, i64 }, ptr %rows, i64 %at
  %row = load { ptr, i64, i64 }, ptr %row.at
  %kernel = extractvalue { ptr, i64, i64 } %row, 0
  %tasks = extractvalue { ptr, i64, i64 } %row, 1
  %distance = extractvalue { ptr, i64, i64 } %row, 2
  %arguments = getelementptr i64, ptr %row.at, i64 %distance
  %next = add i64 %at, 1
  %divisible = icmp sgt i64 %tasks, 1
  %shared = and i1 %owner, %divisible
  br i1 %shared, label %together, label %alone
together:
  call void @share(ptr %pool, ptr %row.at, i64 %tasks, i64 %threads)
  br label %test
alone:
  call void @run_alone(ptr %kernel, ptr %arguments, ptr %bases, ptr %scratch, i64 %tasks)
  br label %test
finish:
  %unfinished = phi i64 [0, %test], [1, %clock], [0, %inspect]
  store i64 %at, ptr %next.at
  br i1 %owner, label %release, label %end
release:
  store atomic i64 0, ptr %owned.at release, align 8
  br label %end
end:
  ret i64 %unfinished
}
